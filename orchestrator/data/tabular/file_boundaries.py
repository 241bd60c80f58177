"""Deciding which episodes continue from one file of a dataset into the next."""

import numpy as np

from offsweep.data.dataset import BoolArray, IndexArray
from offsweep.data.tabular import timestamps
from offsweep.data.tabular.mapped_table import MappedTable

CLOCK_ROLES = ("time", "step")


def separate_files(table: MappedTable) -> None:
    """Give the rows the role `file`, unless every episode id means the same in all the files.

    A row's `file` is the one in which its episode starts. An episode continues in a later file if
    its id is the same there, and each clock advances by a regular interval. Without a clock, it
    must be the last episode of one file, and the first of the next.
    """
    file_lengths = table.input_table.get_file_lengths()
    has_clock = any(map(table.has_role, CLOCK_ROLES))
    has_breaks = table.has_role("next_observation") and table.entry.resets != "marked"
    if not file_lengths or (has_breaks and not (has_clock and table.has_role("episode"))):
        return  # the stored next observations show where each episode ends

    ids = table.read_ids("env_index", "episode")
    order = np.argsort(ids, kind="stable")
    # From here on, the rows are in `order`, and a mask has one item per pair of adjacent rows.
    files = np.repeat(np.arange(len(file_lengths), dtype=np.int32), file_lengths)[order]
    is_same_id = np.diff(ids[order]) == 0
    is_crossing = is_same_id & (np.diff(files) != 0)
    if not is_crossing.any():
        return
    if has_clock:
        continues = _find_regular_intervals(table, order, is_same_id)
    else:
        continues = (np.diff(order) == 1) & table.has_role("episode")
    is_cut = is_crossing & ~continues
    if not is_cut.any() or _has_shuffled_steps(table, ids[order], order):
        return
    is_start = np.append(True, is_cut | ~is_same_id)
    first_files = np.empty(table.row_count, np.intp)
    first_files[order] = files[is_start][np.cumsum(is_start) - 1]
    table.assign_files(first_files)


def _find_regular_intervals(
    table: MappedTable, order: IndexArray, is_same_id: BoolArray
) -> BoolArray:
    """Return where every clock advances without a gap, in at least one of its date formats."""
    is_regular = np.ones_like(is_same_id)
    for role in filter(table.has_role, CLOCK_ROLES):
        masks = []
        for times in table.read_clock(role):
            intervals = timestamps.compute_intervals(times[order])
            threshold = timestamps.get_gap_threshold(intervals[is_same_id], table.get_max_gap(role))
            masks.append((intervals > 0) & (intervals <= threshold))
        is_regular &= np.any(masks, axis=0)
    return is_regular


def _has_shuffled_steps(table: MappedTable, sorted_ids: IndexArray, order: IndexArray) -> bool:
    """Whether the steps are out of order but never repeat, so that sorting joins the files."""
    if not table.has_role("step"):
        return False
    steps = table.read_clock("step")[0][order]
    is_same_id = np.diff(sorted_ids) == 0
    if (steps[1:] > steps[:-1])[is_same_id].all():
        return False
    sorted_steps = steps[np.lexsort((steps, sorted_ids))]
    return bool((sorted_steps[1:] != sorted_steps[:-1])[is_same_id].all())
