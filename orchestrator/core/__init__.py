"""Utilities with no domain logic: errors, validation, files and hardware."""
