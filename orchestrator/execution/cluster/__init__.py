"""Submitting a command to a cluster through Ray Jobs."""
