"""The figures of scores, learning curves and sensitivity."""
