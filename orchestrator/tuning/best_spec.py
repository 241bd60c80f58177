"""Building the winning spec: the spec given to `tune`, with the best candidate's settings."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offsweep.reporting.inputs.spec_paths import rewrite_paths
from offsweep.spec.loader import RawSpec, convert_to_json
from offsweep.storage.directory import StorageDirectory
from offsweep.tuning.search_space import DatasetGroup, SearchSpace
from offsweep.tuning.selection import Selection


@dataclass(frozen=True)
class SpecTemplate:
    """The winning spec without its settings, built on the machine that has the user's files."""

    content: dict[str, Any]
    """The searched spec, with every path inside the spec's directory made relative to it."""
    spec_directories: list[str]
    """The spec's directory as a path relative to the store (if local), then as an absolute path."""


def create_spec_template(raw_spec: RawSpec, store_directory: StorageDirectory) -> SpecTemplate:
    spec_directory = raw_spec.base_directory.resolve()

    def make_relative(path: str) -> str:
        # A path may spell the directory with or without its symbolic links resolved.
        for directory in raw_spec.base_directory.absolute(), spec_directory:
            if Path(path).is_relative_to(directory):
                return Path(path).relative_to(directory).as_posix()
        return path

    content = rewrite_paths(
        convert_to_json(raw_spec.content), make_relative, module_directory=spec_directory
    )
    directories = [str(spec_directory)]
    if store_directory.is_local:
        store_path = Path(store_directory.path).resolve()
        directories.insert(0, os.path.relpath(spec_directory, store_path))
    return SpecTemplate(content, directories)


def build_winning_spec(
    template: SpecTemplate,
    space: SearchSpace,
    selections: Mapping[DatasetGroup, Selection],
    seeds: Sequence[int],
) -> dict[str, Any]:
    """Return the spec with the winner's settings and the confirmation `seeds`.

    A sweep of this spec has the confirmation runs' stage keys, and so reproduces their scores.
    """
    spec = copy.deepcopy(template.content)
    entry = spec["algorithms"][space.entry_name] or {}
    first_group, first_selection = next(iter(selections.items()))
    algorithm_fields = type(space.grid[0].algorithms_by_dataset[first_group[0]]).model_fields
    for name, value in convert_to_json(first_selection.winner).items():
        # Delete the searched list or range. If it is in the algorithm's entry, keep any top-level
        # value of the same name, since other entries use that value.
        del (entry if name in entry else spec)[name]
        # With one winner per dataset, the values go under `per_dataset` below. That can neither
        # override a top-level grid nor supply a required setting, so the entry then needs a value.
        if len(selections) == 1 or name in spec or algorithm_fields[name].is_required():
            entry[name] = value
    if len(selections) > 1:
        overrides = entry.setdefault("per_dataset", {})
        for (dataset,), selection in selections.items():
            overrides[dataset] = overrides.get(dataset, {}) | convert_to_json(selection.winner)
    spec["algorithms"][space.entry_name] = entry
    spec.pop("tune", None)
    return spec | {"seeds": list(seeds)}
