"""Validating a whole spec."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from offsweep.algorithms.field_types import Count, NonNegative, NonNegativeInt, Precision
from offsweep.core.errors import InputError, find_closest_match, format_suggestion, prefix_errors
from offsweep.core.import_paths import (
    ImportDirectories,
    find_import_directories,
    use_import_directories,
)
from offsweep.core.names import normalize_unicode
from offsweep.core.validation import OneOrMore, check_no_duplicates, format_value, validate_model
from offsweep.spec.datasets import DatasetEntry, expand_environments, parse_dataset_entries
from offsweep.spec.display_names import split_math
from offsweep.spec.grid import MAX_RUNS, Configuration, expand_grid, find_algorithm
from offsweep.spec.loader import RawSpec
from offsweep.spec.minari_ids import resolve_minari_id


def _expand_seed_count(value: Any) -> Any:
    """Convert `seeds: 3` to [0, 1, 2]. Return any value that is not a number unchanged."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not 1 <= value <= MAX_RUNS or value % 1:
            raise ValueError(f"should be a count from 1 to {MAX_RUNS:,}, or a list of seeds")
        return list(range(int(value)))
    return value


Seeds = Annotated[list[NonNegativeInt], BeforeValidator(_expand_seed_count), Field(min_length=1)]


class EvaluationSettings(BaseModel, frozen=True):
    episodes: Annotated[Count, Field(le=100_000)] = 10
    """The number of episodes for the final policy."""
    curve_episodes: Annotated[NonNegativeInt, Field(le=100_000)] = 3
    """The number of episodes per policy snapshot, which is one point of the learning curve."""


class _TopLevel(BaseModel):
    """The top-level keys of a spec, other than the settings that its algorithms share."""

    environments: Annotated[list[str], OneOrMore] = []
    datasets: Annotated[list[Any], OneOrMore, Field(min_length=1)]
    algorithms: Annotated[dict[str, Any], Field(min_length=1)]
    seeds: Seeds = [*range(5)]
    evaluation: Any = None
    checkpoint_seconds: NonNegative = 60
    tune: Any = None  # validated by `offsweep tune`


def _check_display_name(display_name: str) -> str:
    split_math(display_name)
    return display_name


class _AlgorithmEntry(BaseModel, coerce_numbers_to_str=True):
    """The keys of an entry under `algorithms`, other than its settings."""

    use: str
    """The algorithm's name or import path. The default is the entry's key."""
    display_name: Annotated[str, AfterValidator(_check_display_name)] | None = None
    datasets: Annotated[list[str], OneOrMore, Field(min_length=1)] | None = None
    per_dataset: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True)
class Spec:
    """A validated spec, with its grids expanded."""

    raw_spec: RawSpec
    datasets: Sequence[DatasetEntry]
    configurations: Sequence[Configuration]
    seeds: Sequence[int]
    evaluation: EvaluationSettings
    checkpoint_seconds: float
    import_directories: ImportDirectories
    """Must be on `sys.path` while the spec's algorithms or environments are used."""
    auto_precision: Precision | None = None
    """What `precision: auto` stands for. `resolve_auto_precision` sets it, if it is used."""

    @property
    def display_names(self) -> dict[str, str]:
        """The `display_name` of each entry under `algorithms` that has one."""
        return {
            key: str(entry["display_name"])
            for key, entry in self.raw_spec.content["algorithms"].items()
            if entry and entry.get("display_name") is not None
        }


def validate_spec(raw_spec: RawSpec) -> Spec:
    """Validate `raw_spec`, which imports its algorithms. Raises InputError at the first error."""
    content, shared_settings = _split_fields(raw_spec.content, _TopLevel)
    for required_key in ("datasets", "algorithms"):
        if required_key not in content and (
            typo := find_closest_match(required_key, shared_settings)
        ):
            raise InputError(f"{typo} is not a key of a spec; did you mean {required_key}?")
    top_level = validate_model(
        _TopLevel, content, format_key_path=str, key_description="a key of a spec"
    )
    check_no_duplicates(top_level.seeds, "seeds")
    evaluation = validate_model(
        EvaluationSettings,
        {} if top_level.evaluation is None else top_level.evaluation,
        "evaluation.{}".format,
        "a setting of evaluation",
    )
    base_directory = raw_spec.base_directory
    datasets = parse_dataset_entries(top_level.datasets, top_level.environments, base_directory)
    import_directories = ImportDirectories(appended=(str(base_directory.absolute()),))
    for dataset in datasets:
        import_directories = import_directories.merge_with(dataset.import_directories)
    dataset_names = [dataset.name for dataset in datasets]
    with use_import_directories(import_directories):
        configurations = _expand_entries(top_level, shared_settings, dataset_names, base_directory)
    paths_by_entry = {configuration.entry: configuration.use for configuration in configurations}
    algorithm_directories = find_import_directories(paths_by_entry.values(), base_directory)
    import_directories = import_directories.merge_with(algorithm_directories)

    runs_per_seed = sum(
        len(configuration.algorithms_by_dataset) for configuration in configurations
    )
    run_count = len(top_level.seeds) * runs_per_seed
    if run_count > MAX_RUNS:
        raise InputError(f"the spec has {run_count:,} runs, and the limit is {MAX_RUNS:,}")
    return Spec(
        raw_spec,
        [dataset.with_import_directories(import_directories) for dataset in datasets],
        configurations,
        top_level.seeds,
        evaluation,
        top_level.checkpoint_seconds,
        import_directories,
    )


def _expand_entries(
    top_level: _TopLevel,
    shared_settings: Mapping[str, Any],
    dataset_names: Sequence[str],
    base_directory: Path,
) -> list[Configuration]:
    valid_keys = dict.fromkeys(_TopLevel.model_fields)
    configurations: list[Configuration] = []
    # Accumulated, because an entry's code may import from the directory of an earlier entry's file.
    algorithm_paths: list[str] = []
    for entry_name, content in top_level.algorithms.items():
        key_path = f"algorithms.{entry_name}"
        if not isinstance(content, dict | None):
            raise InputError(
                f"{key_path} should be a mapping of settings, not {format_value(content)}"
            )
        fields, entry_settings = _split_fields(
            {"use": entry_name} | (content or {}), _AlgorithmEntry
        )
        entry = validate_model(_AlgorithmEntry, fields, partial("{}.{}".format, key_path), "a key")
        algorithm_paths.append(entry.use)
        with use_import_directories(find_import_directories(algorithm_paths, base_directory)):
            with prefix_errors(key_path):
                algorithm_class = find_algorithm(entry.use, base_directory)
            for key in sorted(entry_settings.keys() - algorithm_class.model_fields.keys()):
                suggestion = format_suggestion(
                    key, [*algorithm_class.model_fields, *_AlgorithmEntry.model_fields]
                )
                raise InputError(f"{key_path}.{key} is not a setting of {entry.use}; {suggestion}")
            settings_by_dataset = _resolve_per_dataset_settings(
                entry, key_path, dataset_names, top_level.environments
            )
            configurations += expand_grid(
                entry_name,
                entry.use,
                algorithm_class,
                entry_settings,
                shared_settings,
                settings_by_dataset,
            )
        valid_keys |= dict.fromkeys(algorithm_class.model_fields)
    for key in shared_settings:
        if key not in valid_keys:
            raise InputError(
                f"{key} is neither a key of a spec nor a setting of its algorithms; "
                + format_suggestion(key, valid_keys)
            )
    check_no_duplicates([configuration.label for configuration in configurations], "algorithms")
    return configurations


def _resolve_per_dataset_settings(
    entry: _AlgorithmEntry, key_path: str, dataset_names: Sequence[str], environments: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return dataset name → `per_dataset` settings, for every dataset that `entry` runs on."""

    def expand_names(template: str, key: str, valid_names: Sequence[str]) -> list[str]:
        names = expand_environments(normalize_unicode(template), environments, f"{key_path}.{key}")
        names = [name if name in valid_names else resolve_minari_id(name) for name in names]
        for name in names:
            if name not in valid_names:
                raise InputError(
                    f"{key_path}.{key}: {name} is not a dataset that this entry can run on; "
                    + format_suggestion(name, valid_names)
                )
        return names

    selected_names = [
        name
        for template in entry.datasets or []
        for name in expand_names(template, "datasets", dataset_names)
    ]
    settings_by_dataset: dict[str, dict[str, Any]] = {
        name: {} for name in selected_names or dataset_names
    }
    for template, settings in entry.per_dataset.items():
        for name in expand_names(template, "per_dataset", list(settings_by_dataset)):
            settings_by_dataset[name] |= settings
    return settings_by_dataset


def _split_fields(
    content: Mapping[Any, Any], model: type[BaseModel]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the items of `content` that are fields of `model`, and the remaining items."""
    fields = {key: value for key, value in content.items() if key in model.model_fields}
    return fields, {str(key): value for key, value in content.items() if key not in fields}
