"""Aggregate scores, bootstrap intervals and permutation tests."""
