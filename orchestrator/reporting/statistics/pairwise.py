"""Pairwise comparisons of algorithms, on the datasets where all of them have scores."""

import math
from itertools import combinations

import pandas as pd

from offsweep.reporting.inputs.run_roles import IMPORTED_ROLE
from offsweep.reporting.statistics import bootstrap, significance
from offsweep.reporting.statistics.aggregates import split_by_dataset

PAIR_COLUMNS = [
    *("algorithm", "versus", "verdict", "iqm_difference", "p", "p_holm"),
    *("probability_of_improvement", "ci_low", "ci_high"),
]
MAX_ALGORITHMS_FOR_ALL_PAIRS = 25  # the number of pairs grows quadratically
MAX_IMPROVEMENT_REPS = 10_000  # bootstrap replications for each probability of improvement


def compare_pairs(runs: pd.DataFrame, reps: int) -> tuple[pd.DataFrame, list[str]]:
    """Return a table with one row per pair of algorithms, and notes on the tests' limitations.

    In each row, the interquartile mean (IQM) of `algorithm` is at least that of `versus`.
    """
    groups = runs.assign(value=runs["score"]).groupby("algorithm", sort=False)
    runs_by_algorithm = dict(list(groups))
    iqms = {name: bootstrap.compute_iqm(group["value"].to_numpy()) for name, group in groups}
    ranking = sorted(iqms, key=lambda name: -float(iqms[name]))
    comparison_count = math.comb(len(ranking), 2)
    notes = []
    if len(ranking) <= MAX_ALGORITHMS_FOR_ALL_PAIRS:
        pairs = list(combinations(ranking, 2))
    else:
        pairs = [(ranking[0], other) for other in ranking[1:]]
        notes.append(
            f"With more than {MAX_ALGORITHMS_FOR_ALL_PAIRS} algorithms, only the best is tested "
            f"against the others. Holm's correction still counts all {comparison_count:,} pairs."
        )

    dataset_scores = {name: split_by_dataset(group, "value") for name, group in groups}
    tests = [
        significance.compare_runs(runs_by_algorithm[x], runs_by_algorithm[y], comparison_count)
        for x, y in pairs
    ]
    adjusted_p_values = significance.apply_holm_correction(
        [test.p for test in tests], comparison_count
    )
    improvement_reps = min(reps, MAX_IMPROVEMENT_REPS)
    rows = []
    for (x, y), test, adjusted_p in zip(pairs, tests, adjusted_p_values, strict=True):
        improvement = bootstrap.estimate_probability_of_improvement(
            dataset_scores[x], dataset_scores[y], improvement_reps
        )
        verdict = significance.get_verdict(test.difference, adjusted_p)
        improvement_cells = improvement.value[0], improvement.ci_low[0], improvement.ci_high[0]
        rows.append((x, y, verdict, test.difference, test.p, adjusted_p, *improvement_cells))
    min_attainable_p = min((test.min_attainable_p for test in tests), default=0)
    if min_attainable_p * comparison_count > significance.SIGNIFICANCE_LEVEL:
        notes.append(_format_sample_size_note(runs, comparison_count))
    return pd.DataFrame(rows, columns=PAIR_COLUMNS), notes


def _format_sample_size_note(runs: pd.DataFrame, comparison_count: int) -> str:
    note = "With so few runs, no difference can be significant at 5%"
    if comparison_count > 1:
        note += f" after Holm's correction for {comparison_count:,} comparisons"
    if (runs["role"] == IMPORTED_ROLE).any():
        return f"{note}; more seeds are needed."
    required_run_pair_count = significance.get_min_pair_count(comparison_count)
    required_seed_count = math.ceil(required_run_pair_count / runs["dataset"].nunique())
    return (
        f"{note}. That needs {required_run_pair_count} pairs of runs, "
        f"which is {required_seed_count} seeds here."
    )
