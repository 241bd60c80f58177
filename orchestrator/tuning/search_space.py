"""A spec parsed as a search: the settings that vary, the winner's competitors, and the budget.

An entry is one item under `algorithms`. A candidate is the searched entry with one value for each
searched setting, and the winner is the best candidate. The winner's competitors are the best
baseline (a candidate with `baseline_settings` applied), the other entries, and behaviour cloning.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from offsweep.algorithms.field_types import Count, FiniteFloat, NonNegativeInt
from offsweep.algorithms.registry import BC
from offsweep.algorithms.stages import Algorithm
from offsweep.core.errors import InputError
from offsweep.core.validation import validate_model
from offsweep.policy_evaluation.planner import OPESettings
from offsweep.reporting.statistics.significance import get_min_pair_count
from offsweep.spec import schema
from offsweep.spec.grid import Configuration, format_label, is_range
from offsweep.spec.loader import RawSpec

Point = Mapping[str, Any]
"""A point in the search space: the value of each searched setting, by name."""
DatasetGroup = tuple[str, ...]
"""The names of the datasets whose scores are pooled to select one winner."""
SelectionMethod = Literal["simulator", "fqe", "model_rollout"]


class SearchRange(BaseModel, frozen=True):
    low: FiniteFloat
    high: FiniteFloat
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError(
                f"low must be less than high, but low is {self.low} and high is {self.high}"
            )
        if self.log and self.low <= 0:
            raise ValueError(
                f"low must be greater than 0 in a logarithmic range, but is {self.low}"
            )
        return self


class TuneOptions(BaseModel, frozen=True):
    """The `tune` section of a spec."""

    budget: Annotated[Count, Field(le=10_000)] | None = None
    """The number of candidates to evaluate. By default, the whole grid."""
    round_size: Count = 4
    """The number of candidates per selection round."""
    scheduler: Literal["halving", "none"] | None = None
    """Whether to stop the worse candidates early. By default, only in a large search."""
    sampler_seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    confirmation_seeds: Annotated[Count, Field(le=10_000)] = 10
    """The number of unused seeds on which the winner is compared with its competitors."""
    per_dataset: bool = False
    """Whether to select a separate winner for each dataset."""
    baseline: Annotated[dict[str, Any], Field(min_length=1)] | None = None
    """The settings that turn a candidate into its baseline. See `_resolve_baseline_settings`."""
    by: SelectionMethod | None = None
    """How candidates are scored. By default "simulator", or "fqe" (fitted Q evaluation) if no
    dataset has an environment."""
    fqe: OPESettings = OPESettings()
    """The settings of `ope`, for either of its estimators."""


@dataclass(frozen=True)
class SearchSpace:
    spec: schema.Spec
    options: TuneOptions
    grid: Sequence[Configuration]
    """The configurations of the searched entry, with each range replaced by its two bounds."""
    ranges: Mapping[str, SearchRange]
    fixed_configurations: Sequence[Configuration]
    """The spec's other entries, which the winner must also beat."""
    baseline_settings: Point
    """The values that turn a candidate into its baseline, such as `{"beta": 0}`."""

    @property
    def entry_name(self) -> str:
        """The searched entry's key under `algorithms`."""
        return self.grid[0].entry

    @property
    def dataset_groups(self) -> list[DatasetGroup]:
        names = tuple(self.grid[0].algorithms_by_dataset)
        return [(name,) for name in names] if self.options.per_dataset else [names]

    @property
    def max_candidate_count(self) -> int:
        budget = self.options.budget or len(self.grid)
        return budget if self.ranges else min(budget, len(self.grid))

    def list_values(self, setting: str) -> list[Any]:
        """Return the distinct grid values of `setting`. For a range, these are its bounds."""
        return list(dict.fromkeys(configuration.point[setting] for configuration in self.grid))

    def get_baseline_point(self, point: Point) -> Point:
        """Return `point` with the baseline settings applied."""
        return {**point, **self.baseline_settings}

    def get_label(self, point: Point) -> str:
        return format_label(self.entry_name, point)

    def build_configuration(self, point: Point, datasets: DatasetGroup) -> Configuration:
        """Return the searched entry with the settings of `point`, restricted to `datasets`."""
        template = self.grid[0]
        algorithms = {}
        for dataset in datasets:
            algorithm = template.algorithms_by_dataset[dataset]
            settings = algorithm.model_dump() | dict(point)
            algorithms[dataset] = type(algorithm).model_validate(settings)
        return replace(template, point=point, algorithms_by_dataset=algorithms)

    def list_competitors(self, winner: Configuration) -> list[Configuration]:
        """Return the winner's competitors except for its baseline.

        They are `fixed_configurations`, plus BC with the winner's settings if no entry is BC.
        """
        algorithms = _list_algorithms([winner, *self.fixed_configurations])
        if any(algorithm.is_clone for algorithm in algorithms):
            return list(self.fixed_configurations)
        bc_by_dataset = {
            dataset: BC(**algorithm.model_dump(include=set(BC.model_fields)))
            for dataset, algorithm in winner.algorithms_by_dataset.items()
        }
        bc = Configuration(entry="bc", use="bc", point={}, algorithms_by_dataset=bc_by_dataset)
        return [*self.fixed_configurations, bc]


def parse_search_space(raw_spec: RawSpec) -> SearchSpace:
    """Validate `raw_spec` as a search.

    Raises InputError if it is invalid, or has too few confirmation seeds for a significant result.
    """
    tune_section = raw_spec.content.get("tune") or {}
    if isinstance(tune_section, dict):
        validate_model(
            OPESettings, tune_section.get("fqe", {}), "tune.fqe.{}".format, "a setting of ope"
        )
    options = validate_model(TuneOptions, tune_section, "tune.{}".format, "a key of tune")

    content, ranges = _extract_ranges(raw_spec.content, key_prefix="")
    entries = content.get("algorithms")
    if isinstance(entries, dict):
        content["algorithms"] = dict(entries)
        for name, entry in entries.items():
            if isinstance(entry, dict):
                grid_entry, entry_ranges = _extract_ranges(entry, f"algorithms.{name}.")
                content["algorithms"][name] = grid_entry
                ranges |= entry_ranges
    spec = schema.validate_spec(replace(raw_spec, content=content))
    spec = replace(spec, raw_spec=raw_spec)

    # A configuration's `point` is empty unless its entry has a list or a range of values.
    grid = [configuration for configuration in spec.configurations if configuration.point]
    entry_name = _get_searched_entry_name(grid)
    fixed_configurations = [
        configuration for configuration in spec.configurations if not configuration.point
    ]
    for configuration in fixed_configurations:
        if configuration.algorithms_by_dataset.keys() != grid[0].algorithms_by_dataset.keys():
            raise InputError(
                f"algorithms.{configuration.entry} and algorithms.{entry_name} must use the same "
                f"datasets, but use {list(configuration.algorithms_by_dataset)} and "
                f"{list(grid[0].algorithms_by_dataset)}"
            )
    # A list in the entry overrides a range at the top level of the spec.
    entry_settings = raw_spec.content["algorithms"][entry_name] or {}
    ranges = {
        key: search_range
        for key, search_range in ranges.items()
        if key in grid[0].point and is_range(entry_settings.get(key, raw_spec.content.get(key)))
    }
    if ranges and not options.budget:
        raise InputError(
            f"tune.budget is missing; the range of {' and '.join(ranges)} needs the number of "
            "candidates to try"
        )
    baseline_settings = _resolve_baseline_settings(grid, options)
    space = SearchSpace(spec, options, grid, ranges, fixed_configurations, baseline_settings)
    _check_confirmation_seed_count(space)
    return space


def _list_algorithms(configurations: Sequence[Configuration]) -> list[Algorithm]:
    return [
        algorithm
        for configuration in configurations
        for algorithm in configuration.algorithms_by_dataset.values()
    ]


def _get_searched_entry_name(grid: Sequence[Configuration]) -> str:
    names = list(dict.fromkeys(configuration.entry for configuration in grid))
    if len(names) != 1:
        subject = f"{' and '.join(names)} have" if names else "none has"
        raise InputError(f"tune searches one algorithm, but {subject} a list or a range of values")
    return names[0]


def _extract_ranges(
    mapping: Mapping[str, Any], key_prefix: str
) -> tuple[dict[str, Any], dict[str, SearchRange]]:
    """Return `mapping` with each range replaced by `[low, high]`, and the ranges by key.

    The spec's validation then checks both bounds, as it does any list of values.
    """
    ranges = {
        key: validate_model(SearchRange, value, f"{key_prefix}{key}.".__add__, "a key of a range")
        for key, value in mapping.items()
        if is_range(value)
    }
    bounds = {key: [search_range.low, search_range.high] for key, search_range in ranges.items()}
    return dict(mapping) | bounds, ranges


def _resolve_baseline_settings(grid: Sequence[Configuration], options: TuneOptions) -> Point:
    """Return `tune.baseline`, else the algorithm's ablation, else the searched settings' defaults.

    The ablation is the settings that disable the algorithm's distinctive feature, such as `beta: 0`
    for a gradient penalty. It is used only if it changes at least one candidate.
    """
    algorithms = _list_algorithms(grid)
    algorithm_class = type(algorithms[0])

    def changes_any_candidate(settings: Point) -> bool:
        return any(
            getattr(algorithm, key) != value
            for algorithm in algorithms
            for key, value in settings.items()
        )

    requested_settings: Point
    if options.baseline:
        requested_settings = options.baseline
    elif changes_any_candidate(algorithm_class.ablation):
        requested_settings = algorithm_class.ablation
    else:
        requested_settings = {
            key: algorithm_class.model_fields[key].default for key in grid[0].point
        }
    settings = algorithms[0].model_dump() | dict(requested_settings)
    baseline_algorithm = validate_model(
        algorithm_class, settings, "tune.baseline.{}".format, f"a setting of {grid[0].use}"
    )
    baseline_settings = {key: getattr(baseline_algorithm, key) for key in requested_settings}
    if not changes_any_candidate(baseline_settings):
        raise InputError(
            "tune.baseline equals every candidate, so there is nothing to compare: "
            f"all have {baseline_settings}"
        )
    return baseline_settings


def _check_confirmation_seed_count(space: SearchSpace) -> None:
    groups = space.dataset_groups
    seed_count = space.options.confirmation_seeds
    # Each seed gives one pair of runs per dataset in a group.
    min_pair_count = get_min_pair_count(comparison_count=len(groups))
    required_count = math.ceil(min_pair_count / len(groups[0]))
    if seed_count < required_count:
        raise InputError(
            f"tune.confirmation_seeds is {seed_count}, too few for any result to be significant "
            f"at the 5% level; this search needs at least {required_count}"
        )
