"""Small self-contained experiments on critic identifiability and distribution shift."""
