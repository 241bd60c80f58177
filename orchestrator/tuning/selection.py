"""Selecting the best candidate on the selection seeds, and the configurations to confirm."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise

import pandas as pd

from offsweep.core.errors import RunError
from offsweep.reporting.statistics import bootstrap
from offsweep.reporting.statistics.aggregates import add_comparison_values
from offsweep.spec.grid import Configuration
from offsweep.tuning import halving
from offsweep.tuning.sampler import propose_points
from offsweep.tuning.search_space import DatasetGroup, Point, SearchSpace

RoundRunner = Callable[[Sequence[Configuration]], pd.DataFrame]
"""Runs configurations on the selection seeds, and returns a table of all runs so far."""
PointsByGroup = dict[DatasetGroup, Sequence[Point]]
Scorer = Callable[[Point], float]


@dataclass(frozen=True)
class Selection:
    """The result of the selection rounds for one dataset group."""

    winner: Point
    baseline: Point
    """The best of all candidates' baselines by IQM, so that the baseline is tuned too."""
    candidate_count: int


def select_winners(space: SearchSpace, run_round: RoundRunner) -> dict[DatasetGroup, Selection]:
    """For each dataset group, select the candidate with the highest IQM on the selection seeds.

    Candidates are proposed and scored at the first rung, and the best are promoted to each later
    one. Without successive halving, the only rung is the full length.
    """
    scores = _SelectionScores(space, run_round)
    rungs = halving.list_rungs(space)
    points = _run_proposal_rounds(space, scores, rungs[0])
    candidate_counts = {group: len(candidates) for group, candidates in points.items()}
    for rung, next_rung in pairwise(rungs):
        for group in points:
            points[group] = _promote_points(space, points[group], scores.get_scorer(group, rung))
        scores.run_points(points, next_rung)

    selections = {}
    for group, final_points in points.items():
        get_iqm = scores.get_scorer(group, rungs[-1])
        candidates, baselines = _split_points(space, final_points)
        selections[group] = Selection(
            winner=max(candidates, key=get_iqm),
            baseline=max(baselines, key=get_iqm),
            candidate_count=candidate_counts[group],
        )
    return selections


class _SelectionScores:
    """Runs points on the selection seeds, and keeps each one's IQM at each rung."""

    def __init__(self, space: SearchSpace, run_round: RoundRunner) -> None:
        self._space, self._run_round = space, run_round
        self._shared_stage_names = halving.find_shared_stage_names(space)
        self._iqms_by_group: dict[DatasetGroup, dict[str, float]] = {}

    def run_points(self, points: PointsByGroup, rung: Fraction) -> None:
        """Run each of `points`, and its baseline, up to `rung`."""
        space = self._space
        configurations = [
            halving.truncate_configuration(
                space.build_configuration(point, group), rung, self._shared_stage_names
            )
            for group, candidates in points.items()
            for candidate in candidates
            for point in (candidate, space.get_baseline_point(candidate))
        ]
        runs = self._run_round(configurations)
        for group in points:
            self._iqms_by_group[group] = _compute_iqms_by_label(runs[runs["dataset"].isin(group)])

    def get_scorer(self, group: DatasetGroup, rung: Fraction) -> Scorer:
        iqms = self._iqms_by_group[group]
        return lambda point: iqms[halving.format_rung_name(self._space.get_label(point), rung)]


def _run_proposal_rounds(
    space: SearchSpace, scores: _SelectionScores, rung: Fraction
) -> PointsByGroup:
    """Run the candidates that the sampler proposes up to `rung`, and return them all."""
    proposal_generators = {group: propose_points(space) for group in space.dataset_groups}
    pending_points = {group: next(generator) for group, generator in proposal_generators.items()}
    all_points: PointsByGroup = {group: [] for group in proposal_generators}
    while pending_points:
        scores.run_points(pending_points, rung)
        for group, candidates in list(pending_points.items()):
            all_points[group] = [*all_points[group], *candidates]
            iqms = list(map(scores.get_scorer(group, rung), candidates))
            try:
                pending_points[group] = proposal_generators[group].send(iqms)
            except StopIteration:
                del pending_points[group]
    return all_points


def _promote_points(space: SearchSpace, points: Sequence[Point], get_iqm: Scorer) -> list[Point]:
    """Return the best candidates and, ranked separately, the best baselines.

    `run_points` adds each promoted candidate's own baseline. The winner therefore cannot beat the
    final baseline merely because an early rung eliminated that baseline.
    """
    candidates, baselines = _split_points(space, points)
    return [
        *halving.select_survivors(candidates, get_iqm),
        *halving.select_survivors(baselines, get_iqm),
    ]


def _split_points(space: SearchSpace, points: Sequence[Point]) -> tuple[list[Point], list[Point]]:
    """Return the points that differ from their baselines, and the distinct baselines."""
    candidates = [point for point in points if point != space.get_baseline_point(point)]
    if not candidates:
        raise RunError("every evaluated candidate equals its baseline; increase tune.budget")
    baselines = {space.get_label(point): point for point in map(space.get_baseline_point, points)}
    return candidates, list(baselines.values())


def build_confirmation_configurations(
    space: SearchSpace, selections: Mapping[DatasetGroup, Selection]
) -> list[Configuration]:
    """Return the winner, its baseline and its other competitors, in that order."""

    def merge_groups(points: Mapping[DatasetGroup, Point], title_suffix: str) -> Configuration:
        """Return one configuration that uses each group's point on that group's datasets."""
        configurations = [
            space.build_configuration(point, group) for group, point in points.items()
        ]
        algorithms = {
            dataset: algorithm
            for configuration in configurations
            for dataset, algorithm in configuration.algorithms_by_dataset.items()
        }
        title = f"{space.entry_name}({title_suffix})" if len(configurations) > 1 else ""
        return replace(configurations[0], algorithms_by_dataset=algorithms, title=title)

    winner_points = {group: selection.winner for group, selection in selections.items()}
    baseline_points = {group: selection.baseline for group, selection in selections.items()}
    winner = merge_groups(winner_points, "tuned")
    baseline = merge_groups(baseline_points, "baseline")
    return [winner, baseline, *space.list_competitors(winner)]


def _compute_iqms_by_label(runs: pd.DataFrame) -> dict[str, float]:
    values_by_label = add_comparison_values(runs).groupby("algorithm")["value"]
    return {
        label: float(bootstrap.compute_iqm(values.to_numpy())) for label, values in values_by_label
    }
