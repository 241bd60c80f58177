"""Expanding an entry under `algorithms` into labelled configurations."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, get_origin

from offsweep.algorithms.registry import BUILT_IN_ALGORITHMS
from offsweep.algorithms.stages import Algorithm
from offsweep.core.errors import InputError, format_suggestion
from offsweep.core.import_paths import resolve_import_path
from offsweep.core.validation import check_no_duplicates, validate_model

MAX_RUNS = 200_000


@dataclass(frozen=True)
class Truncation:
    """Stops some of a run's training stages early, as a rung of successive halving does."""

    fraction: Fraction
    """The fraction of its `steps` after which a stage stops."""
    full_stage_names: frozenset[str]
    """The stages that are not truncated."""


@dataclass(frozen=True)
class Configuration:
    """One point of an entry's grid, which becomes a row of the report."""

    entry: str
    """The entry's key under `algorithms`."""
    use: str
    """The algorithm's name or import path: the spec's `use` value."""
    point: Mapping[str, Any]
    """Setting → value, for each of the entry's grid axes."""
    algorithms_by_dataset: Mapping[str, Algorithm]
    """Dataset name → the algorithm with its settings, for each dataset that it runs on."""
    title: str = ""
    """If set, replaces the default label. `tune` sets it when it selects settings per dataset."""
    truncation: Truncation | None = None

    @property
    def label(self) -> str:
        return self.title or format_label(self.entry, self.point)


def find_algorithm(name_or_path: str, base_directory: Path) -> type[Algorithm]:
    """Return the class for a built-in name, `module:Class` or `file.py:Class`.

    The caller must have put the import directories of `name_or_path` on `sys.path`.
    """
    if name_or_path in BUILT_IN_ALGORITHMS:
        return BUILT_IN_ALGORITHMS[name_or_path]
    if ":" not in name_or_path:
        suggestion = format_suggestion(name_or_path, BUILT_IN_ALGORITHMS)
        raise InputError(f"{name_or_path} is not an algorithm; {suggestion}")
    import_path = resolve_import_path(name_or_path, base_directory)
    try:
        target = pkgutil.resolve_name(import_path)
    except Exception as error:
        raise InputError(f"cannot import {name_or_path}: {type(error).__name__}: {error}") from None
    if not (isinstance(target, type) and issubclass(target, Algorithm)):
        raise InputError(
            f"{name_or_path} is not a subclass of offsweep.algorithms.stages.Algorithm"
        )
    return target


def expand_grid(
    entry_name: str,
    name_or_path: str,
    algorithm_class: type[Algorithm],
    entry_settings: Mapping[str, Any],
    shared_settings: Mapping[str, Any],
    settings_by_dataset: Mapping[str, Mapping[str, Any]],
) -> list[Configuration]:
    """Return a configuration for every combination of an entry's list-valued settings.

    `settings_by_dataset` has an item for each dataset that the entry runs on. Its settings override
    `entry_settings`, which override `shared_settings`, the settings at the spec's top level.
    """
    entry_path = f"algorithms.{entry_name}"
    inherited_settings = {
        key: value for key, value in shared_settings.items() if key in algorithm_class.model_fields
    }
    merged_settings = inherited_settings | dict(entry_settings)

    def get_key_path(key: str, dataset: str | None = None) -> str:
        if dataset and key in settings_by_dataset[dataset]:
            return f"{entry_path}.per_dataset.{dataset}.{key}"
        return (
            key
            if key in inherited_settings and key not in entry_settings
            else f"{entry_path}.{key}"
        )

    def create_algorithm(settings: dict[str, Any], dataset: str | None = None) -> Algorithm:
        format_key_path = partial(get_key_path, dataset=dataset)
        return validate_model(
            algorithm_class, dict(settings), format_key_path, f"a setting of {name_or_path}"
        )

    axes = {
        key: _list_axis_values(algorithm_class, key, value)
        for key, value in merged_settings.items()
    }
    for key, values in axes.items():
        if not values:
            raise InputError(f"{get_key_path(key)} is an empty grid; give at least one value")
        if is_range(values[0]):
            raise InputError(f"{get_key_path(key)} is a range, which only `offsweep tune` searches")
    grid_size = prod(map(len, axes.values()))
    if grid_size * len(settings_by_dataset) > MAX_RUNS:
        raise InputError(
            f"{entry_path} has {grid_size:,} configurations; the limit is {MAX_RUNS:,} runs"
        )
    varied_keys = [key for key, values in axes.items() if len(values) > 1]
    for dataset, dataset_settings in settings_by_dataset.items():
        if conflicting_keys := [key for key in dataset_settings if key in varied_keys]:
            raise InputError(
                f"{entry_path}.per_dataset.{dataset}.{conflicting_keys[0]} overrides a grid axis, "
                "so the report's labels would show the wrong value; use a separate entry"
            )

    configurations = []
    for values in product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        algorithm = create_algorithm(settings)
        algorithms_by_dataset = dict.fromkeys(settings_by_dataset, algorithm)
        for dataset, dataset_settings in settings_by_dataset.items():
            if dataset_settings:
                overridden_settings = settings | dict(dataset_settings)
                algorithms_by_dataset[dataset] = create_algorithm(overridden_settings, dataset)
        point = {key: getattr(algorithm, key) for key in varied_keys}
        configurations.append(Configuration(entry_name, name_or_path, point, algorithms_by_dataset))
    check_no_duplicates([configuration.label for configuration in configurations], entry_path)
    return configurations


def is_range(value: Any) -> bool:
    """Whether `value` is a search range for `tune`, such as `{low: 0, high: 1}`."""
    return isinstance(value, dict) and bool(value.keys() & {"low", "high"})


def format_label(name: str, settings: Mapping[str, Any]) -> str:
    """Return a label such as `phased(alpha=0.25)`, or `name` if there are no settings."""
    arguments = ", ".join(f"{key}={format_setting(value)}" for key, value in settings.items())
    return f"{name}({arguments})" if arguments else name


def format_setting(value: Any) -> str:
    """Format a setting's value as it is written in YAML."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_setting, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def _list_axis_values(algorithm_class: type[Algorithm], key: str, value: Any) -> Sequence[Any]:
    """Return a setting's grid values.

    For a list-typed setting such as `hidden`, [8, 16] is one grid value, and [[8], [16]] is two.
    """
    if not isinstance(value, list | tuple):
        return [value]
    field = algorithm_class.model_fields.get(key)
    is_list_typed = field is not None and get_origin(field.annotation) in (tuple, list)
    if is_list_typed and not any(isinstance(item, list | tuple) for item in value):
        return [value]
    return value
