"""Comparing stored next observations with the observations of other rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offsweep.data.dataset import BoolArray, IndexArray
from offsweep.policy import Array

SAMPLE_SIZE = 5000
MIN_NOISE_SAMPLE_SIZE = 20
ROUNDING_TOLERANCE = 1e-4  # of a component's standard deviation
# A multiple of the median mismatch. For Gaussian noise that median is 0.67 σ, so this is 6.7 σ.
NOISE_TOLERANCE = 10
# NOISE_TOLERANCE applies if at least this fraction of the mismatched components look like noise.
MIN_NOISY_COMPONENT_FRACTION = 0.2
# Rows are sequential if, among those that end no episode, the fraction of breaks is below this.
MAX_SEQUENTIAL_BREAK_FRACTION = 0.75
# `find_chain_order` must double the linked rows, which is impossible if over half are linked
# already. The extra 0.05 allows for sampling error.
MAX_UNORDERED_LINK_FRACTION = 0.55


@dataclass(frozen=True)
class Continuity:
    """A break is a row i where next_observations[i] differs from observations[i + 1]."""

    breaks: BoolArray
    """True on each break. False on the last row."""
    is_sequential: bool
    """False if most rows are unrelated to the following one, as in a sample of transitions."""


def measure_continuity(
    observations: Array, next_observations: Array, ends: BoolArray
) -> Continuity:
    """Find the breaks, with a tolerance for rounding and for independent sensor noise."""
    breaks = np.append(_find_mismatches(observations, next_observations), False)
    non_end_rows = np.flatnonzero(~ends[:-1])
    if not breaks[non_end_rows].any():
        return Continuity(breaks, is_sequential=True)
    rng = np.random.default_rng(0)
    sampled_rows = rng.choice(non_end_rows, min(SAMPLE_SIZE, len(non_end_rows)), replace=False)
    tolerance = ROUNDING_TOLERANCE * observations[sampled_rows].std(axis=0)
    is_large_sample = len(sampled_rows) >= MIN_NOISE_SAMPLE_SIZE
    median_mismatch = np.median(
        np.abs(next_observations[sampled_rows] - observations[sampled_rows + 1]), axis=0
    )
    if is_large_sample and median_mismatch.any():
        random_pair_mismatch = np.abs(
            next_observations[sampled_rows] - observations[np.roll(sampled_rows, 1)]
        )
        # A mismatch looks like noise if it is under half of that between unrelated rows.
        is_noise = median_mismatch < np.median(random_pair_mismatch, axis=0) / 2
        if is_noise[median_mismatch > 0].mean() >= MIN_NOISY_COMPONENT_FRACTION:
            tolerance += NOISE_TOLERANCE * median_mismatch
    rows = np.flatnonzero(breaks)
    breaks[rows] = (np.abs(next_observations[rows] - observations[rows + 1]) > tolerance).any(1)
    has_few_breaks = bool(breaks[non_end_rows].mean() < MAX_SEQUENTIAL_BREAK_FRACTION)
    return Continuity(breaks, is_sequential=not is_large_sample or has_few_breaks)


def find_chain_order(observations: Array, next_observations: Array) -> IndexArray | None:
    """Order shuffled or interleaved transitions so that each follows the one that led to it.

    A row is linked if its next observation equals the following row's observation. Return None
    unless the new order links more than twice as many rows as the current order does.
    """
    row_count = len(observations)
    if row_count < 3:
        return None
    sampled_rows = np.random.default_rng(0).integers(row_count - 1, size=SAMPLE_SIZE)
    is_linked = (next_observations[sampled_rows] == observations[sampled_rows + 1]).all(axis=1)
    if is_linked.mean() > MAX_UNORDERED_LINK_FRACTION:
        return None
    link_count = np.count_nonzero(~_find_mismatches(observations, next_observations))
    observation_keys, next_keys = _hash_rows(observations), _hash_rows(next_observations)
    # Link a source row to the target row whose observation is the source's next observation.
    targets = _select_rows_with_unique_keys(observation_keys, np.arange(row_count))
    # A terminal row may store its own observation as a placeholder.
    sources = _select_rows_with_unique_keys(
        next_keys, np.flatnonzero(next_keys != observation_keys)
    )
    _, source_indices, target_indices = np.intersect1d(
        next_keys[sources], observation_keys[targets], assume_unique=True, return_indices=True
    )
    if len(source_indices) <= 2 * link_count:
        return None
    rows = np.arange(row_count)
    predecessors = rows.copy()
    predecessors[targets[target_indices]] = sources[source_indices]
    # Pointer doubling: after k rounds, `heads[i]` is 2**k links before row i, or is the first row
    # of its chain, and `depths[i]` is the number of links between the two.
    heads, depths = predecessors, (predecessors != rows).astype(np.intp)
    for _ in range(row_count.bit_length()):
        increments = depths[heads]
        if not increments.any():
            break
        depths, heads = depths + increments, heads[heads]
    is_in_cycle = predecessors[heads] != heads
    return np.lexsort((depths, np.where(is_in_cycle, rows, heads)))


def _find_mismatches(observations: Array, next_observations: Array) -> BoolArray:
    """Return the mask (next_observations[:-1] != observations[1:]).any(axis=1)."""
    # Mismatches are usually few, so this is quicker than a reduction over each short row.
    differs = next_observations[:-1] != observations[1:]
    if np.count_nonzero(differs) > len(differs):
        return np.asarray(differs.any(axis=1))
    mismatches = np.zeros(len(differs), np.bool_)
    mismatches[np.flatnonzero(differs) // differs.shape[1]] = True
    return mismatches


def _hash_rows(values: Array) -> NDArray[np.uint64]:
    keys = np.zeros(len(values), np.uint64)
    for column in values.T:
        keys ^= (column + np.float32(0)).view(np.uint32)  # adding zero turns −0 into 0
        keys *= np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing: 2**64 / golden ratio
        keys ^= keys >> np.uint64(29)
    return keys


def _select_rows_with_unique_keys(keys: NDArray[np.uint64], rows: IndexArray) -> IndexArray:
    """Return the elements of `rows` whose key occurs only once in `keys[rows]`."""
    _, first_indices, counts = np.unique(keys[rows], return_index=True, return_counts=True)
    unique_rows: IndexArray = rows[first_indices[counts == 1]]
    return unique_rows
