"""The public functions, which combine the layers below."""
