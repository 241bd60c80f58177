"""A permutation test of the difference in IQM between two algorithms, and Holm's correction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from offsweep.reporting.inputs.run_roles import IMPORTED_ROLE
from offsweep.reporting.statistics.bootstrap import MAX_CHUNK_SIZE, FloatArray, compute_iqm

SIGNIFICANCE_LEVEL = 0.05
MAX_EXACT_PAIRS = 13  # up to this many pairs of runs, every permutation is enumerated
# N sampled permutations give p ≥ 1 / (N + 1). N is chosen so that this bound is
# SIGNIFICANCE_LEVEL / (comparison_count × P_RESOLUTION_FACTOR), then clipped to the range below.
P_RESOLUTION_FACTOR = 4
MIN_PERMUTATION_LIMIT, MAX_PERMUTATION_LIMIT = 10_000, 500_000
# Sampling stops early once this many permutations give a difference at least as large as the
# observed one, since p's relative standard error is then at most 1 / √500 ≈ 4.5%.
MAX_EXTREME_COUNT = 500
MAX_BATCH_SIZE = 1000  # permutations

Verdict = Literal["better", "worse", "cannot tell"]
UnpairedScores = Sequence[tuple[Sequence[float], Sequence[float]]]
"""For each dataset, the unpaired scores of the first and of the second algorithm."""


@dataclass(frozen=True)
class PermutationTestResult:
    difference: float
    """The first algorithm's IQM minus the second's."""
    p: float
    """The two-sided p-value."""
    min_attainable_p: float
    """The smallest p-value that is possible with these numbers of runs."""


class _PairingKey(NamedTuple):
    """Two algorithms' runs are paired if their keys are equal."""

    dataset: str
    seed: int
    pairing_group: int
    """0 for a run from a store. Unique to the algorithm for an imported run, so it has no pair."""


def get_min_pair_count(comparison_count: int = 1) -> int:
    """Return the fewest pairs of runs that can give significance after Holm's correction."""
    # With n pairs, the smallest two-sided p-value is 2 / 2**n.
    return math.ceil(math.log2(2 * comparison_count / SIGNIFICANCE_LEVEL))


def get_verdict(difference: float, p: float) -> Verdict:
    """Classify an IQM `difference` by its sign, or as `cannot tell` if `p` is not significant."""
    if p > SIGNIFICANCE_LEVEL:
        return "cannot tell"
    return "better" if difference > 0 else "worse"


def apply_holm_correction(p_values: Sequence[float], comparison_count: int = 0) -> FloatArray:
    """Return Holm-adjusted p-values, in the order of `p_values`.

    `comparison_count` is the size of the family of hypotheses, if only some of them were tested.
    """
    order = np.argsort(p_values, kind="stable")
    multipliers = max(comparison_count, len(p_values)) - np.arange(len(p_values))
    scaled = np.array(p_values)[order] * multipliers
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted


def compare_runs(
    x_runs: pd.DataFrame, y_runs: pd.DataFrame, comparison_count: int = 1
) -> PermutationTestResult:
    """Test the difference in IQM between the runs of two algorithms.

    Both tables need the columns `dataset`, `seed`, `role` and `value`. Runs from a store with the
    same dataset and seed share random numbers, so they are permuted as a pair. All other runs,
    including imported ones, are permuted within their dataset.
    """
    x_values = _index_by_pairing_key(x_runs, imported_pairing_group=1)
    y_values = _index_by_pairing_key(y_runs, imported_pairing_group=2)
    paired_keys = sorted(x_values.keys() & y_values.keys())
    paired = np.array([[values[key] for key in paired_keys] for values in (x_values, y_values)])
    unpaired_by_dataset: dict[str, tuple[list[float], list[float]]] = {}
    for algorithm_index, values in enumerate([x_values, y_values]):
        for key in sorted(values.keys() - paired_keys):
            samples = unpaired_by_dataset.setdefault(key.dataset, ([], []))
            samples[algorithm_index].append(values[key])
    unpaired = [unpaired_by_dataset[dataset] for dataset in sorted(unpaired_by_dataset)]
    return run_permutation_test(paired, unpaired, comparison_count)


def run_permutation_test(
    paired: FloatArray, unpaired: UnpairedScores, comparison_count: int = 1
) -> PermutationTestResult:
    """Test the difference in IQM. `paired` has shape (2, pair_count), one row per algorithm.

    A larger `comparison_count` samples more permutations, so that p can fall below Holm's smallest
    threshold, `SIGNIFICANCE_LEVEL / comparison_count`.
    """
    pair_count = paired.shape[1]
    x_scores = np.concatenate([paired[0], *(x for x, _ in unpaired)])
    y_scores = np.concatenate([paired[1], *(y for _, y in unpaired)])
    observed_difference = float(compute_iqm(x_scores) - compute_iqm(y_scores))
    unpaired_split_count = math.prod(math.comb(len(x) + len(y), len(x)) for x, y in unpaired)
    distinct_permutation_count = 2**pair_count * unpaired_split_count
    # With equal sample sizes, exchanging all labels gives a second, equally extreme permutation.
    is_symmetric = all(len(x) == len(y) for x, y in unpaired)
    min_attainable_p = min(1, (2 if is_symmetric else 1) / distinct_permutation_count)

    is_exact = pair_count <= MAX_EXACT_PAIRS and not unpaired
    required_permutation_count = round(P_RESOLUTION_FACTOR * comparison_count / SIGNIFICANCE_LEVEL)
    permutation_limit = min(
        max(MIN_PERMUTATION_LIMIT, required_permutation_count), MAX_PERMUTATION_LIMIT
    )
    extreme_threshold = abs(observed_difference) * (1 - 1e-9) - 1e-12  # tolerates rounding in ties
    extreme_count = permutation_count = 0
    for differences in _generate_null_differences(paired, unpaired, is_exact):
        extreme_count += int(np.count_nonzero(abs(differences) >= extreme_threshold))
        permutation_count += len(differences)
        if extreme_count >= MAX_EXTREME_COUNT or permutation_count >= permutation_limit:
            break
    if is_exact:
        p = extreme_count / permutation_count
    else:  # the observed labelling counts as one more sample
        p = (extreme_count + 1) / (permutation_count + 1)
    return PermutationTestResult(observed_difference, max(p, min_attainable_p), min_attainable_p)


def _index_by_pairing_key(
    runs: pd.DataFrame, imported_pairing_group: int
) -> dict[_PairingKey, float]:
    rows = zip(runs["dataset"], runs["seed"], runs["role"], runs["value"], strict=True)
    return {
        _PairingKey(dataset, seed, imported_pairing_group if role == IMPORTED_ROLE else 0): value
        for dataset, seed, role, value in rows
    }


def _generate_null_differences(
    paired: FloatArray, unpaired: UnpairedScores, is_exact: bool
) -> Iterator[FloatArray]:
    """Yield batches of IQM differences under permuted labels.

    If `is_exact`, one batch has every permutation. Otherwise the batches are random and never end.
    """
    rng = np.random.default_rng(seed=0)
    pair_count = paired.shape[1]
    unpaired_strata = [(np.array([*x, *y]), len(x)) for x, y in unpaired]
    run_count = 2 * pair_count + sum(len(scores) for scores, _ in unpaired_strata)
    batch_size = max(1, min(MAX_BATCH_SIZE, MAX_CHUNK_SIZE // run_count))
    while True:
        if is_exact:  # row i holds the bits of i
            swap_mask = np.arange(2**pair_count)[:, None] >> np.arange(pair_count) & 1
        else:
            swap_mask = rng.integers(2, size=(batch_size, pair_count))
        x_parts = [np.where(swap_mask, paired[1], paired[0])]
        y_parts = [np.where(swap_mask, paired[0], paired[1])]
        for scores, x_count in unpaired_strata:
            shuffled = rng.permuted(np.broadcast_to(scores, (batch_size, len(scores))), axis=1)
            x_parts.append(shuffled[:, :x_count])
            y_parts.append(shuffled[:, x_count:])
        yield compute_iqm(np.hstack(x_parts)) - compute_iqm(np.hstack(y_parts))
        if is_exact:
            return
