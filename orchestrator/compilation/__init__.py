"""Compiling updates with Inductor. Every use of a private torch API is here."""
