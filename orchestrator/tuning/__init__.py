"""Hyperparameter search: selection on one set of seeds, then confirmation on unused seeds."""
