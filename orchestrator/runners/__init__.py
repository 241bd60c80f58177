"""Executes one attempt at a stage on a worker. Does not import Ray."""
