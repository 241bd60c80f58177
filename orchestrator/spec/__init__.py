"""Reads a spec from YAML, validates it, and expands its grids into configurations."""
