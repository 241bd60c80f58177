"""Built-in specs, which commands accept by name, as in `offsweep sweep quickstart`."""
