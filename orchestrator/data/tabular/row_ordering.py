"""Sorting a table's rows chronologically. Rows that are already in order are not moved."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from offsweep.core.errors import InputError
from offsweep.data.dataset import IndexArray
from offsweep.data.tabular.continuity import find_chain_order
from offsweep.data.tabular.mapped_table import MappedTable
from offsweep.data.tabular.timestamps import find_recurring_id_row

ID_ROLES = ("file", "env_index", "episode")


def sort_rows(table: MappedTable) -> None:
    """Sort by environment, episode and step, and then so that next_obs[i] equals obs[i + 1]."""
    if table.has_role("env_index"):
        _group_rows(table, "env_index")
    if table.has_role("step"):
        _sort_by_step(table)
    if table.has_role("next_observation") and table.entry.resets != "marked":
        order = find_chain_order(
            table.read_matrix("observation"), table.read_matrix("next_observation")
        )
        if order is not None:
            table.reorder_rows(order)
    # An episode id that recurs later may be a reused id. Group its rows only if one of these
    # columns can verify that they continue the same episode.
    can_verify_order = any(map(table.has_role, ("step", "time", "next_observation")))
    if table.has_role("episode") and can_verify_order:
        _group_rows(table, *ID_ROLES)


def _group_rows(table: MappedTable, *roles: str) -> None:
    ids = table.read_ids(*roles)
    if table.is_reordered or find_recurring_id_row(ids) is not None:
        table.reorder_rows(np.argsort(ids, kind="stable"))


def _sort_by_step(table: MappedTable) -> None:
    ids = table.read_ids(*ID_ROLES)
    steps, *alternative_steps = table.read_clock("step")
    is_same_id = ids[1:] == ids[:-1]
    is_increasing, is_decreasing = steps[1:] > steps[:-1], steps[1:] < steps[:-1]
    if find_recurring_id_row(ids) is None:
        if not table.is_listed("step") and not (is_same_id & (is_increasing | is_decreasing)).any():
            table.unassign_role("step")  # constant in each episode, so not a counter
            return
        if is_increasing[is_same_id].all():
            return
    if alternative_steps:  # the same text, parsed with day and month swapped
        raise InputError(
            f"{table.format_names('step')} could have its day or its month first, which decides "
            "the order of the rows; write it as year-month-day"
        )
    order = np.lexsort((steps, ids))
    repeated_row = _find_repeated_row(ids, steps, order)
    if repeated_row is None:
        table.reorder_rows(order)
    elif table.has_role("episode"):
        raise InputError(
            f"{table.format_names('step')} repeats within one {table.format_names('episode')} in "
            f"{table.locate_row(repeated_row)}; remove repeated rows, or list all the columns that "
            f"identify an episode under columns.episode, or set columns.step: null"
        )
    elif is_decreasing[is_same_id].sum() > is_increasing[is_same_id].sum():
        table.reorder_rows(np.arange(table.row_count)[::-1])  # the file is newest first


def _find_repeated_row(ids: IndexArray, steps: NDArray[Any], order: IndexArray) -> int | None:
    """Return the first row that repeats an (id, step) pair. `order` sorts by that pair."""
    previous_rows, rows = order[:-1], order[1:]
    is_repeat = (ids[rows] == ids[previous_rows]) & (steps[rows] == steps[previous_rows])
    return int(rows[is_repeat].min()) if is_repeat.any() else None
