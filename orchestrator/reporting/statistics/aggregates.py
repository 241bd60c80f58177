"""Aggregate metrics and performance profiles, for each group of datasets and overall."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from offsweep.core.names import join_names
from offsweep.reporting.statistics import bootstrap
from offsweep.reporting.statistics.bootstrap import FloatArray, IntervalEstimate

OVERALL_GROUP = "all"
MINARI_GROUP = "Minari-scale"
SUMMARY_COLUMNS = ["group", "algorithm", "metric", "estimate", "ci_low", "ci_high"]
PROFILE_COLUMNS = ["group", "algorithm", "threshold", "estimate", "ci_low", "ci_high"]
PROFILE_THRESHOLD_COUNT = 101


@dataclass(frozen=True)
class Comparison:
    """The aggregate results of all algorithms."""

    summary: pd.DataFrame
    """The aggregate metrics, with `SUMMARY_COLUMNS`."""
    profiles: pd.DataFrame
    """The performance profiles, with `PROFILE_COLUMNS`."""
    common_runs: pd.DataFrame
    """The runs in the overall aggregates: those on datasets where every algorithm has a score."""
    notes: list[str]
    """Which datasets and intervals were omitted, and why."""


class _EstimateRow(NamedTuple):
    group: str
    algorithm: str
    metric_or_threshold: str | float
    estimate: float
    ci_low: float
    ci_high: float


def compare_algorithms(
    runs: pd.DataFrame, reps: int = bootstrap.DEFAULT_REPS, minari_datasets: Sequence[str] = ()
) -> Comparison:
    """Compute each algorithm's aggregate metrics and performance profile, with 95% intervals.

    `runs` needs the columns `algorithm`, `dataset`, `group` and `score`; runs without a score are
    ignored. `reps` is the number of bootstrap replications. `minari_datasets` use a different
    score scale, so they are aggregated only with each other.
    """
    scored_runs = runs.dropna(subset="score")
    if scored_runs.empty:
        empty_summary = pd.DataFrame(columns=SUMMARY_COLUMNS)
        empty_profiles = pd.DataFrame(columns=PROFILE_COLUMNS)
        return Comparison(empty_summary, empty_profiles, scored_runs, [])
    # The first threshold is below every score, so that each profile starts at a fraction of 1.
    min_threshold = np.floor(min(0, scored_runs["score"].min() - 1))
    max_threshold = np.ceil(max(100, scored_runs["score"].max()))
    thresholds = np.linspace(min_threshold, max_threshold, PROFILE_THRESHOLD_COUNT)

    notes = []
    is_minari = scored_runs["dataset"].isin(minari_datasets)
    pooled_runs = scored_runs if is_minari.all() else scored_runs[~is_minari]
    groups = [(OVERALL_GROUP, pooled_runs), *pooled_runs.groupby("group", sort=False)]
    if len(pooled_runs) < len(scored_runs):
        groups.append((MINARI_GROUP, scored_runs[is_minari]))
        notes += [
            f"{dataset} is scored on Minari's scale, so it is excluded from the overall "
            f"aggregates, and aggregated under {MINARI_GROUP}."
            for dataset in scored_runs.loc[is_minari, "dataset"].unique()
        ]

    summary_rows: list[_EstimateRow] = []
    profile_rows: list[_EstimateRow] = []
    # A group with the same datasets as OVERALL_GROUP reuses the overall estimates.
    estimate_cache = {}
    for group, group_runs in groups:
        common_datasets, exclusion_notes = _find_common_datasets(group_runs)
        if group in (OVERALL_GROUP, MINARI_GROUP):
            notes += exclusion_notes
        common_runs = group_runs[group_runs["dataset"].isin(common_datasets)]
        for algorithm, algorithm_runs in common_runs.groupby("algorithm", sort=False):
            cache_key = (algorithm, *common_datasets)
            if cache_key not in estimate_cache:
                dataset_scores = split_by_dataset(algorithm_runs, "score")
                estimate_cache[cache_key] = (
                    bootstrap.estimate_aggregates(dataset_scores, reps),
                    bootstrap.estimate_performance_profile(dataset_scores, thresholds, reps),
                )
            metrics, profile = estimate_cache[cache_key]
            summary_rows += _to_rows(group, algorithm, bootstrap.METRICS, metrics)
            profile_rows += _to_rows(group, algorithm, thresholds, profile)
    if names := [row.algorithm for row in summary_rows if np.isnan(row.ci_high)]:
        notes.append(
            f"{join_names(list(dict.fromkeys(names)))}: with only one run on some dataset, there "
            "is no confidence interval, since the variance between runs cannot be estimated."
        )
    overall_datasets, _ = _find_common_datasets(pooled_runs)
    return Comparison(
        summary=pd.DataFrame(summary_rows, columns=SUMMARY_COLUMNS),
        profiles=pd.DataFrame(profile_rows, columns=PROFILE_COLUMNS),
        common_runs=pooled_runs[pooled_runs["dataset"].isin(overall_datasets)],
        notes=notes,
    )


def add_comparison_values(runs: pd.DataFrame) -> pd.DataFrame:
    """Add a `value` column to compare runs by: the score or, without one, the raw return.

    A diverged run without a score gets the value (lowest return on its dataset) − 1, so that it
    ranks last. Runs with no value are dropped.
    """
    lowest_returns = runs.groupby("dataset")["return"].transform("min").fillna(0)
    returns = runs["return"].where(runs["status"] != "diverged", lowest_returns - 1)
    return runs.assign(value=runs["score"].fillna(returns)).dropna(subset="value")


def split_by_dataset(runs: pd.DataFrame, column: str) -> list[FloatArray]:
    """Return one array of `column` for each dataset, in order of dataset name."""
    return [values.to_numpy(float) for _, values in runs.groupby("dataset")[column]]


def summarise_by_dataset(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the mean and standard deviation of each measure, per dataset and algorithm.

    The columns `runs`, `done` and `below_clone` count all runs, the completed ones, and those with
    a lower return than the behaviour cloning policy.
    """
    has_goal = runs["success_rate"].notna().groupby(runs["dataset"]).transform("any")
    success_rates = runs["success_rate"].mask(has_goal & (runs["status"] == "diverged"), 0)
    return (
        runs.assign(is_done=runs["status"] == "done", success_rate=success_rates)
        .groupby(["dataset", "algorithm"], sort=False)
        .agg(
            runs=("status", "size"),
            done=("is_done", "sum"),
            below_clone=("below_clone", "sum"),
            mean_return=("return", "mean"),
            std_return=("return", "std"),
            mean_score=("score", "mean"),
            std_score=("score", "std"),
            mean_success_rate=("success_rate", "mean"),
            std_success_rate=("success_rate", "std"),
        )
        .reset_index()
        .sort_values("dataset", kind="stable", ignore_index=True)
    )


def _to_rows(
    group: str, algorithm: str, labels: Iterable[str | float], estimate: IntervalEstimate
) -> list[_EstimateRow]:
    values = zip(labels, estimate.value, estimate.ci_low, estimate.ci_high, strict=True)
    return [_EstimateRow(group, algorithm, *row) for row in values]


def _find_common_datasets(runs: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Return the datasets on which every algorithm has a score, and notes on the rest."""
    run_counts = pd.crosstab(runs["dataset"], runs["algorithm"])
    datasets_by_missing: dict[tuple[str, ...], list[str]] = {(): []}
    for dataset, counts in run_counts.iterrows():
        datasets_by_missing.setdefault(tuple(counts.index[counts == 0]), []).append(str(dataset))
    common_datasets = datasets_by_missing.pop(())
    notes = [
        f"{datasets[0]} has no score for {join_names(missing)}, so it is excluded from the overall "
        f"aggregates{f', as is the case for {join_names(datasets[1:])}' if datasets[1:] else ''}."
        for missing, datasets in datasets_by_missing.items()
    ]
    return common_datasets, notes
