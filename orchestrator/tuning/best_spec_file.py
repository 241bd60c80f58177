"""Rewriting the paths in a stored winning spec, so that they are valid where it is read."""

import os
from pathlib import Path
from typing import Any

from offsweep.reporting.inputs.spec_paths import rewrite_paths
from offsweep.spec.loader import dump_yaml
from offsweep.storage.directory import StorageDirectory
from offsweep.storage.manifest import Manifest, SearchRecord
from offsweep.storage.store import Store

UNRESOLVED_PATHS_HEADER = (
    "# Paths are relative to the searched spec's directory: save this file there.\n"
)


def resolve_winning_spec(
    store: Store, manifest: Manifest, output_directory: StorageDirectory
) -> tuple[dict[str, Any], str] | tuple[None, None]:
    """Return the winning spec with absolute paths, and as YAML for a file in `output_directory`.

    Both are None if `manifest` has no search.
    """
    search = manifest.search
    if not search:
        return None, None
    if search.spec_directories:  # empty only if offsweep 0.3.1 stored the search
        spec = search.winning_spec
    else:
        spec = _upgrade_legacy_spec(search, manifest, store)
    spec_directory = _find_spec_directory(spec, search, store)
    if not spec_directory:
        return spec, UNRESOLVED_PATHS_HEADER + dump_yaml(spec)

    def make_absolute(path: str) -> str:
        return os.path.normpath(spec_directory / path) if _is_relative(path) else path

    def make_relative_to_output(path: str) -> str:
        output_path = Path(output_directory.path).resolve()
        return os.path.relpath(spec_directory / path, output_path) if _is_relative(path) else path

    if output_directory.is_local:
        yaml_text = dump_yaml(rewrite_paths(spec, make_relative_to_output))
    else:
        header = UNRESOLVED_PATHS_HEADER if _list_relative_paths(spec) else ""
        yaml_text = header + dump_yaml(spec)
    return rewrite_paths(spec, make_absolute), yaml_text


def _find_spec_directory(spec: dict[str, Any], search: SearchRecord, store: Store) -> Path | None:
    """Return the first of `search.spec_directories` that has all of the spec's files, or None.

    There is a relative and an absolute path, since the store or the spec may have moved.
    """
    paths = _list_relative_paths(spec)
    # offsweep 0.3.1 recorded no directory, so the store's parent is tried.
    for recorded_path in search.spec_directories or [os.pardir]:
        directory = Path(store.directory.path, recorded_path).resolve()
        if all((directory / path).exists() or any(directory.glob(path)) for path in paths):
            return directory
    return None


def _upgrade_legacy_spec(search: SearchRecord, manifest: Manifest, store: Store) -> dict[str, Any]:
    """Convert a winning spec of offsweep 0.3.1, making paths relative to the store's parent.

    That version made every path absolute, and dropped a top-level list, such as `hidden`, that
    the searched entry overrode.
    """
    entry_name = next(run.entry for run in manifest.runs if run.algorithm == search.winner)
    entry = manifest.spec["algorithms"][entry_name] or {}
    dropped_settings = {
        name: value
        for name, value in manifest.spec.items()
        if name in entry and name not in search.winning_spec
    }
    store_parent = Path(store.directory.path).parent

    def make_relative(path: str) -> str:
        is_inside = store.directory.is_local and Path(path).is_relative_to(store_parent)
        return os.path.relpath(path, store_parent) if is_inside else path

    return rewrite_paths(search.winning_spec | dropped_settings, make_relative)


def _list_relative_paths(spec: dict[str, Any]) -> list[str]:
    paths = []

    def record_path(path: str) -> str:
        paths.append(path)
        return path

    rewrite_paths(spec, record_path)
    return list(filter(_is_relative, paths))


def _is_relative(path: str) -> bool:
    return not Path(path).expanduser().is_absolute()
