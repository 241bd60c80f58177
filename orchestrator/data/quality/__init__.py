"""The checks of `offsweep data check`."""
