"""Offline reinforcement learning sweeps, from a search space to a paper-style report."""

import lazy_loader

# The API is listed in __init__.pyi. Each name is imported on first use, so that a command pays
# only for the libraries that it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
