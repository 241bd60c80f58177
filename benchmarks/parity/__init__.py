"""Numerical parity of offsweep's updates with their reference implementations."""
