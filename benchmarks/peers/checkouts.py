"""Importing a module from a peer's checkout, without the packages that its update does not use."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

UNUSED_PACKAGES = ("d4rl", "gym", "pyrallis", "wandb")


def import_peer_module(directory: Path, name: str, *stub_names: str) -> ModuleType:
    """Import `name` from `directory`, with stubs for `UNUSED_PACKAGES` and `stub_names`."""
    stubs = {stub_name: mock.Mock() for stub_name in (*UNUSED_PACKAGES, *stub_names)}
    with (
        mock.patch.object(sys, "path", [str(directory), *sys.path]),
        mock.patch.object(sys, "dont_write_bytecode", True),  # leaves the checkout unchanged
    ):
        sys.modules |= stubs
        try:
            return importlib.import_module(name)
        finally:
            for stub_name in stubs:
                del sys.modules[stub_name]
