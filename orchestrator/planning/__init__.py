"""Converts a spec to a graph of stages, each with the key that it is stored under."""
