"""Aggregates over runs and datasets, with stratified-bootstrap intervals (Agarwal et al., 2021).

A dataset here is what that paper calls a task. `reps` is the number of bootstrap replications.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
DatasetScores = Sequence[FloatArray]
"""One array per dataset, with one score per run. The arrays may differ in length."""

METRICS = ("mean", "iqm", "median", "optimality_gap")
DEFAULT_REPS = 50_000
MAX_CHUNK_SIZE = 2**17  # resampled scores held at once, which bounds the memory use


@dataclass(frozen=True)
class IntervalEstimate:
    """Point estimates and 95% confidence intervals. The bounds are NaN if a dataset has one run."""

    value: FloatArray
    ci_low: FloatArray
    ci_high: FloatArray


def compute_iqm(scores: FloatArray) -> FloatArray:
    """Return the interquartile mean (the 25% trimmed mean) along the last axis."""
    run_count = scores.shape[-1]
    trim_count = run_count // 4
    trimmed_scores = np.sort(scores)[..., trim_count : run_count - trim_count]
    means: FloatArray = trimmed_scores.mean(axis=-1)
    return means


def estimate_aggregates(
    dataset_scores: DatasetScores, reps: int = DEFAULT_REPS
) -> IntervalEstimate:
    """Estimate `METRICS`, in that order, from `reps` bootstrap replications.

    The mean and median are over the datasets' mean scores. The IQM and the optimality gap,
    100 − mean(min(score, 100)), are over all runs.
    """
    run_counts = np.array([len(scores) for scores in dataset_scores])
    dataset_offsets = run_counts.cumsum() - run_counts

    def compute_metrics(scores: FloatArray) -> FloatArray:
        dataset_means = np.add.reduceat(scores, dataset_offsets, axis=1) / run_counts
        optimality_gap = 100 - np.minimum(scores, 100).mean(axis=1)
        return np.column_stack(
            [
                dataset_means.mean(axis=1),
                compute_iqm(scores),
                np.median(dataset_means, axis=1),
                optimality_gap,
            ]
        )

    return _run_stratified_bootstrap(dataset_scores, compute_metrics, reps)


def estimate_performance_profile(
    dataset_scores: DatasetScores, thresholds: FloatArray, reps: int = DEFAULT_REPS
) -> IntervalEstimate:
    """Estimate the fraction of runs with a score above each of the ascending `thresholds`."""

    def compute_fractions(bin_indices: NDArray[np.intp]) -> FloatArray:
        bin_counts = _bincount_rows(bin_indices, len(thresholds) + 1)
        fractions: FloatArray = 1 - bin_counts.cumsum(axis=1)[:, :-1] / bin_indices.shape[1]
        return fractions

    # The profile depends only on the number of thresholds that each score exceeds.
    dataset_bin_indices = [np.searchsorted(thresholds, scores) for scores in dataset_scores]
    return _run_stratified_bootstrap(dataset_bin_indices, compute_fractions, reps)


def estimate_probability_of_improvement(
    x_scores: DatasetScores, y_scores: DatasetScores, reps: int = DEFAULT_REPS
) -> IntervalEstimate:
    """Estimate P(X > Y) for one run of each algorithm, averaged over datasets. A tie is 1/2."""
    # Datasets get disjoint ranges of ranks, so that one cumulative count covers all of them.
    x_ranks, y_ranks = [], []
    rank_count = 0
    for x, y in zip(x_scores, y_scores, strict=True):
        unique_scores, ranks = np.unique(np.concatenate([x, y]), return_inverse=True)
        x_ranks.append(ranks[: len(x)] + rank_count)
        y_ranks.append(ranks[len(x) :] + rank_count)
        rank_count += len(unique_scores)
    x_counts = np.array([len(scores) for scores in x_scores])
    y_counts = np.array([len(scores) for scores in y_scores])
    x_run_count = x_counts.sum()
    # Per run of X: its weight, and the number of Y runs on earlier datasets, which all rank lower.
    weights = np.repeat(1 / (x_counts * y_counts * len(x_counts)), x_counts)
    earlier_dataset_y_counts = np.repeat(y_counts.cumsum() - y_counts, x_counts)

    def compute_probability(sampled_ranks: NDArray[np.intp]) -> FloatArray:
        y_rank_counts = _bincount_rows(sampled_ranks[:, x_run_count:], rank_count)
        # The number of Y runs below each rank, where a tie counts as 1/2.
        y_counts_below = y_rank_counts.cumsum(axis=1) - y_rank_counts / 2
        win_counts = np.take_along_axis(y_counts_below, sampled_ranks[:, :x_run_count], axis=1)
        dataset_win_counts = win_counts - earlier_dataset_y_counts
        probability: FloatArray = (dataset_win_counts * weights).sum(axis=1, keepdims=True)
        return probability

    return _run_stratified_bootstrap([*x_ranks, *y_ranks], compute_probability, reps)


def compute_expected_maximum(scores: FloatArray) -> FloatArray:
    """Return the expected maximum of k scores drawn without replacement, for k = 1 to n."""
    sorted_scores = np.sort(scores)
    n = len(scores)
    probabilities = np.full(n, 1 / n)  # P_k(i): sorted_scores[i] is the maximum of k draws
    expected_maxima = []
    for k in range(1, n + 1):
        expected_maxima.append(probabilities @ sorted_scores)
        # P_k(i) = C(i, k − 1) / C(n, k), so P_{k+1}(i) / P_k(i) = (i − k + 1)(k + 1) / (k (n − k)).
        probabilities *= np.maximum(np.arange(n) - k + 1, 0) * (k + 1) / (k * max(n - k, 1))
    return np.array(expected_maxima)


def _bincount_rows(values: NDArray[np.intp], bin_count: int) -> NDArray[np.intp]:
    """Count each integer in [0, bin_count) in each row. Returns shape (row_count, bin_count)."""
    flat_indices = values + bin_count * np.arange(len(values))[:, None]
    counts = np.bincount(flat_indices.ravel(), minlength=bin_count * len(values))
    return counts.reshape(-1, bin_count)


def _run_stratified_bootstrap(
    strata: Sequence[NDArray[Any]], statistic: Callable[[NDArray[Any]], FloatArray], reps: int
) -> IntervalEstimate:
    """Resample within each stratum, and return percentile intervals of `statistic`.

    `statistic` maps shape (replications, total run count) to (replications, value count).
    """
    strata = [np.sort(stratum) for stratum in strata]  # makes the result independent of run order
    point_estimate = statistic(np.concatenate(strata)[None])[0]
    if min(map(len, strata)) < 2:
        undefined = np.full_like(point_estimate, np.nan)
        return IntervalEstimate(point_estimate, undefined, undefined)

    rng = np.random.default_rng(seed=0)
    run_count = sum(map(len, strata))
    reps_per_chunk = max(1, MAX_CHUNK_SIZE // max(len(point_estimate), run_count))
    replicates = np.empty((len(point_estimate), reps))
    for start in range(0, reps, reps_per_chunk):
        chunk_reps = min(reps_per_chunk, reps - start)
        resampled_strata = [
            stratum[rng.integers(len(stratum), size=(chunk_reps, len(stratum)))]
            for stratum in strata
        ]
        replicates[:, start : start + chunk_reps] = statistic(np.hstack(resampled_strata)).T
    ci_low, ci_high = np.percentile(replicates, [2.5, 97.5], axis=1, overwrite_input=True)
    return IntervalEstimate(point_estimate, ci_low, ci_high)
