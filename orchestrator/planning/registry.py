"""`registry.json`: the entry point and the source fingerprint of each built-in stage id.

A stage's key depends on its id, not on its entry point, so its code can be moved or renamed without
invalidating stored results. A user's stage is not registered, and its entry point is its id.
"""

import json
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from importlib import resources
from typing import Any, NamedTuple


class RegistryEntry(NamedTuple):
    entry_point: str
    """Where the stage's code is now, as `module:function`."""
    fingerprint: str
    """The hash of the stage's source when `make seal` was last run."""


class FingerprintCache(NamedTuple):
    """The hashes of built-in definitions at the last seal. Using them saves parsing the source."""

    module_names: list[str]
    """The modules that `hashes` were computed from."""
    checksum: str
    """Of those modules' bytes. The cache is valid only while it matches."""
    hashes: dict[str, str]
    """By import path."""


@cache
def load_fingerprint_cache() -> FingerprintCache:
    return FingerprintCache(**_read_json("fingerprint_cache.json"))


@cache
def load_registry() -> dict[str, RegistryEntry]:
    entries = _read_json("registry.json")
    return {stage_id: RegistryEntry(**entry) for stage_id, entry in entries.items()}


@cache
def load_pinned_hashes() -> Mapping[str, str]:
    """Return "STAGE_ID vVERSION DEPENDENCIES" → content hash, for `diagnose` and `ope` stages.

    Earlier releases computed these hashes differently. Using them instead of the current formula's
    keeps the stages' keys, and so their stored results.
    """
    return _read_json("pinned_hashes.json")


@cache
def get_stage_id(entry_point: str) -> str:
    """Return the id that is registered for `entry_point`, or else `entry_point` itself."""
    stage_ids = {entry.entry_point: stage_id for stage_id, entry in load_registry().items()}
    return stage_ids.get(entry_point, entry_point)


def get_entry_point(stage_id: str) -> str:
    entry = load_registry().get(stage_id)
    return entry.entry_point if entry else stage_id


def import_stage_function(stage_id: str) -> Callable[..., Any]:
    function: Callable[..., Any] = pkgutil.resolve_name(get_entry_point(stage_id))
    return function


def _read_json(filename: str) -> dict[str, Any]:
    content: dict[str, Any] = json.loads((resources.files(__package__) / filename).read_bytes())
    return content
