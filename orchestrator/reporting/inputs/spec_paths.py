"""Rewriting the file paths in a parsed spec."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from offsweep.spec.datasets import expand_environments, is_dataset_id

PathRewriter = Callable[[str], str]


def expand_datasets(spec: Mapping[str, Any]) -> list[Any]:
    """Return the entries under `datasets`, with `{env}` expanded for each environment."""
    templates = _to_list(spec["datasets"])
    environments = _to_list(spec.get("environments", []))
    return [
        entry
        for template in templates
        for entry in expand_environments(template, environments, "datasets")
    ]


def rewrite_paths(
    spec: Mapping[str, Any], rewrite: PathRewriter, module_directory: Path | None = None
) -> dict[str, Any]:
    """Return a copy of `spec`, with `rewrite` applied to each dataset path and `file.py:Class`.

    `module:Class` counts as `module.py:Class` if that file is in `module_directory`. An
    environment's `kwargs` are not rewritten, since stage keys contain them verbatim.
    """

    def rewrite_import_path(import_path: str) -> str:
        file, _, name = import_path.rpartition(":")
        if file and module_directory and (module_directory / f"{file}.py").is_file():
            file += ".py"
        return f"{rewrite(file)}:{name}" if file.endswith(".py") else import_path

    # Each entry is copied separately, since entries from one template share nested mappings.
    datasets = [
        _rewrite_dataset(copy.deepcopy(entry), rewrite, rewrite_import_path)
        for entry in expand_datasets(spec)
    ]
    algorithms = dict(spec["algorithms"])
    for label, entry in spec["algorithms"].items():
        name_or_path = (entry or {}).get("use", label)
        rewritten_path = rewrite_import_path(name_or_path)
        if rewritten_path != name_or_path:
            algorithms[label] = (entry or {}) | {"use": rewritten_path}
    return {**spec, "datasets": datasets, "algorithms": algorithms}


def _rewrite_dataset(
    entry: Any, rewrite_file: PathRewriter, rewrite_import_path: PathRewriter
) -> Any:
    if isinstance(entry, str):
        if is_dataset_id(entry):
            return entry
        path = rewrite_file(entry)
        # A rewritten path that resembles a dataset id needs the explicit form.
        return {"path": path} if is_dataset_id(path) else path
    if isinstance(entry.get("path"), list):
        entry["path"] = [rewrite_file(path) for path in entry["path"]]
    elif entry.get("path"):
        entry["path"] = rewrite_file(entry["path"])
    if isinstance(entry.get("env"), dict):
        entry["env"]["id"] = rewrite_import_path(entry["env"]["id"])
    elif entry.get("env"):
        entry["env"] = rewrite_import_path(entry["env"])
    return entry


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
