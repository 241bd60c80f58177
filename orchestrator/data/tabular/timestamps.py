"""Episode ends inferred from episode ids, times and step counters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offsweep.core.errors import InputError
from offsweep.data.dataset import BoolArray, IndexArray
from offsweep.data.field_validation import RowLocator

GAP_FACTOR = 1.5  # times the median interval; one missing sample doubles an interval


@dataclass(frozen=True)
class Clock:
    """A time column or a step counter."""

    name: str
    parses: Sequence[NDArray[Any]]
    """The column's values, as one array per valid date format: two if day and month could swap."""
    is_counter: bool
    gap_threshold: float | None
    """A longer interval ends an episode. None means GAP_FACTOR times the median interval."""
    locate_row: RowLocator


def find_recurring_id_row(ids: IndexArray) -> int | None:
    """Return the first row whose id recurs after a different id: 3 for [7, 7, 8, 7]."""
    starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    first_indices = np.unique(ids[starts], return_index=True)[1]
    recurring_rows = np.delete(starts, first_indices)
    return int(recurring_rows[0]) if len(recurring_rows) else None


def compute_intervals(times: NDArray[Any]) -> NDArray[np.float64]:
    """Return the differences between successive rows, in seconds for timestamps."""
    if times.dtype.kind in "mM":
        return np.asarray(np.diff(times) / np.timedelta64(1, "s"))
    return np.diff(times.astype(np.float64))


def get_gap_threshold(intervals: NDArray[np.float64], max_gap: float | None) -> float:
    """Return `max_gap`, or else GAP_FACTOR times the median of the positive `intervals`."""
    positive_intervals = intervals[intervals > 0]
    if max_gap or not len(positive_intervals):
        return max_gap or np.inf
    return GAP_FACTOR * float(np.median(positive_intervals))


def find_clock_ends(
    clock: Clock, known_ends: BoolArray, has_ids: bool
) -> tuple[BoolArray, BoolArray]:
    """Return the masks (restarts, gaps), each of shape (row_count − 1,).

    With interval = time[i + 1] − time[i], row i is a restart if interval < 0, and a gap if
    interval > `clock.gap_threshold`. The gaps exclude `known_ends`, the mask of the ends found so
    far. `has_ids` is whether the table has a column of episode ids.
    """
    results, errors = [], []
    for times in clock.parses:
        try:
            results.append(_find_ends(clock, times, known_ends, has_ids))
        except InputError as error:
            errors.append(error)
    if not results:
        raise errors[0]
    # An ambiguous date is accepted only if both date formats give the same episode ends.
    differs = np.logical_or(*results[0]) != np.logical_or(*results[-1])
    differs &= ~known_ends
    if differs.any():
        raise InputError(
            f"{clock.name} could have its day or its month first, which decides whether there is "
            f"a gap after {clock.locate_row(int(differs.argmax()))}; write it as year-month-day"
        )
    return results[0]


def _find_ends(
    clock: Clock, times: NDArray[Any], known_ends: BoolArray, has_ids: bool
) -> tuple[BoolArray, BoolArray]:
    intervals = compute_intervals(times)
    suggestion = (
        "" if clock.is_counter else f", or set columns.step to {clock.name} to sort by that column"
    )
    # Without episode ids, a clock restart marks the start of the next episode.
    restarts = intervals < 0
    is_not_increasing = intervals <= 0 if has_ids else intervals == 0
    is_not_increasing &= ~known_ends
    if is_not_increasing.any():
        row = int(is_not_increasing.argmax()) + 1
        raise InputError(
            f"{clock.name} does not advance in {clock.locate_row(row)}; a row "
            f"is repeated or out of order, or the values were rounded. Correct the rows{suggestion}"
        )
    in_episode_intervals = intervals[~known_ends]
    if (in_episode_intervals < 0).sum() > (in_episode_intervals > 0).sum():
        raise InputError(
            f"{clock.name} mostly runs backwards; sort the rows with the oldest first{suggestion}"
        )
    if not len(in_episode_intervals):
        return restarts, np.zeros_like(restarts)
    gap_threshold = get_gap_threshold(in_episode_intervals, clock.gap_threshold)
    gaps = ~known_ends & (intervals > gap_threshold)

    # A negative interval is a restart if it returns to the earliest time, or if both adjacent
    # intervals are regular. Otherwise the row is out of order.
    is_irregular = np.pad(gaps | (restarts & ~known_ends), 1)
    has_irregular_neighbour = is_irregular[:-2] | is_irregular[2:]
    elapsed = np.cumsum(np.append(0, intervals))
    time_after_earliest = (elapsed - elapsed.min())[1:]
    regular_interval = gap_threshold / GAP_FACTOR
    returns_to_earliest = time_after_earliest < regular_interval / 2
    is_out_of_order = restarts & ~known_ends & ~returns_to_earliest & has_irregular_neighbour
    if is_out_of_order.any():
        row = int(is_out_of_order.argmax()) + 1
        raise InputError(
            f"{clock.name} is out of order in {clock.locate_row(row)}; "
            f"sort the rows, or name the column of episode ids under columns.episode{suggestion}"
        )
    return restarts, gaps
