"""The exception for an invalid user-defined algorithm."""


class DefinitionError(ValueError):
    """An algorithm's settings, networks or updates break a rule of docs/own-algorithm.md."""
