"""Successive halving (Jamieson and Talwalkar, 2016): only the best candidates train to the end.

A rung is a fraction of the training steps. A promoted candidate continues from its state at the
previous rung, and so ends with the result of an uninterrupted run.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction

from offsweep.spec.grid import Configuration, Truncation
from offsweep.tuning.search_space import Point, SearchSpace

REDUCTION_FACTOR = 3
RUNGS = Fraction(1, REDUCTION_FACTOR**2), Fraction(1, REDUCTION_FACTOR), Fraction(1)
MAX_CANDIDATES_WITHOUT_HALVING = 8


def list_rungs(space: SearchSpace) -> Sequence[Fraction]:
    """Return the fractions of the steps at which candidates are compared. The last is 1."""
    is_large = space.max_candidate_count > MAX_CANDIDATES_WITHOUT_HALVING
    scheduler = space.options.scheduler or ("halving" if is_large else "none")
    return RUNGS if scheduler == "halving" else RUNGS[-1:]


def select_survivors(points: Sequence[Point], get_iqm: Callable[[Point], float]) -> list[Point]:
    """Return the best 1 / `REDUCTION_FACTOR` of `points`, rounded up. Ties go to the earlier."""
    survivor_count = math.ceil(len(points) / REDUCTION_FACTOR)
    return sorted(points, key=get_iqm, reverse=True)[:survivor_count]


def format_rung_name(name: str, rung: Fraction) -> str:
    """Return the label or entry `name` as it appears at `rung`, so that no report mixes rungs."""
    return name if rung == 1 else f"{name} at {float(rung):.0%} of its steps"


def truncate_configuration(
    configuration: Configuration, rung: Fraction, shared_stage_names: frozenset[str]
) -> Configuration:
    if rung == 1:
        return configuration
    return replace(
        configuration,
        entry=format_rung_name(configuration.entry, rung),
        title=format_rung_name(configuration.label, rung),
        truncation=Truncation(rung, shared_stage_names),
    )


def find_shared_stage_names(space: SearchSpace) -> frozenset[str]:
    """Return the names of the stages on which no searched setting has an effect."""
    all_names, varying_names = set(), set()
    for dataset, first_algorithm in space.grid[0].algorithms_by_dataset.items():
        first_lineage = first_algorithm.stages().get_lineage()
        for configuration in space.grid:
            for stage in configuration.algorithms_by_dataset[dataset].stages().get_lineage():
                all_names.add(stage.name)
                if stage not in first_lineage:
                    varying_names.add(stage.name)
    return frozenset(all_names - varying_names)
