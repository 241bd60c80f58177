"""Rejection of unused columns that may mark episodes, terminals or row order.

Such a column is accepted only if it agrees with the episodes and the order found without it.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offsweep.core.errors import InputError
from offsweep.data.dataset import BoolArray
from offsweep.data.tabular import timestamps
from offsweep.data.tabular.column_names import find_step_rank, find_suggested_role
from offsweep.data.tabular.episode_boundaries import EpisodeBoundaries
from offsweep.data.tabular.mapped_table import MappedTable

ROLE_DESCRIPTIONS = {
    "episode": "an episode id",
    "env_index": "the index of a vector environment",
    "step": "a step counter",
    "time": "a time",
    "terminal": "a terminal flag",
    "discount": "a discount that is 0 on terminal rows",
    "first": "a flag on each episode's first row",
    "last": "a flag on each episode's last row",
}
TERMINAL_ROLES = ("terminal", "discount")
# Role → the other roles that, when set to null under `columns`, also disable its check.
RELATED_ROLES = {"last": ("timeout",), "discount": ("terminal",), "time": ("step",)}


def check_unused_columns(table: MappedTable, boundaries: EpisodeBoundaries) -> None:
    for index in table.get_unused_indices():
        name = table.input_table.names[index]
        # An unnamed first column may be the index that pandas writes.
        role = find_suggested_role(name) if name or index == 0 else None
        if not role or any(map(table.is_null, (role, *RELATED_ROLES.get(role, ())))):
            continue
        if not _is_redundant(table, boundaries, index, role):
            raise InputError(
                f"the column {name or repr(name)} looks like {ROLE_DESCRIPTIONS[role]}, but is not "
                f"used; name it under columns.{role} or its actual role, or else under "
                "columns.ignore"
            )


def _is_redundant(table: MappedTable, boundaries: EpisodeBoundaries, index: int, role: str) -> bool:
    """Whether the unused column `index`, whose name suggests `role`, is safe to ignore."""
    shape = table.input_table.get_shape(index) or (table.row_count,)
    if math.prod(shape) == 1 or math.prod(shape[1:]) != 1:
        return True  # a scalar, or a vector or an image in each row
    if shape[0] != table.row_count:  # such as one length or index for each episode
        return _has_terminals(table) if role in TERMINAL_ROLES else boundaries.has_marked_timeouts
    try:
        values = table.read_unused_column(index)
    except InputError:
        return False
    if len(values) != table.row_count:
        return True  # a list in each row
    if _is_constant(values):
        return True
    is_same_episode = ~boundaries.ends[:-1]  # whether row i + 1 is in the episode of row i
    changes = values[1:] != values[:-1]
    is_constant_per_episode = not changes[is_same_episode].any()
    if role in ("step", "time"):
        name = table.input_table.names[index]
        is_order_needed = boundaries.continuity.is_sequential and not is_constant_per_episode
        return not is_order_needed or _agrees_with_order(table, name, values, is_same_episode)
    is_fractional = values.dtype.kind == "f" and (values != values.round()).any()
    if (is_fractional or values.dtype.kind in "mM") and changes.mean() > 0.5:
        return True  # a measurement, which is neither an id nor a flag
    if role in ("episode", "env_index"):
        return is_constant_per_episode or not boundaries.continuity.is_sequential
    if role in TERMINAL_ROLES:
        return _has_terminals(table) and _agrees_with_ends(table, boundaries, values, role)
    is_first_flag = role == "first" and _is_constant(values[1:][is_same_episode])
    return (
        is_constant_per_episode
        or is_first_flag
        or _agrees_with_ends(table, boundaries, values, role)
    )


def _has_terminals(table: MappedTable) -> bool:
    return any(map(table.has_role, (*TERMINAL_ROLES, "done")))


def _agrees_with_ends(
    table: MappedTable, boundaries: EpisodeBoundaries, values: NDArray[Any], role: str
) -> bool:
    """Whether `values` is a flag that adds nothing to `boundaries`.

    The flag must have one value, "unset", on all the rows that end no episode. It must be set at
    every end, or else only at terminals (for TERMINAL_ROLES) or only at timeouts (for other roles).
    """
    ends, terminals = boundaries.ends[:-1], boundaries.terminals[:-1]
    non_end_values = values[:-1][~ends]
    if not len(non_end_values) or not _is_constant(non_end_values):
        return False
    is_set = values[:-1] != non_end_values[0]
    if is_set[ends].all():
        return True
    return _has_terminals(table) and bool((terminals[is_set] == (role in TERMINAL_ROLES)).all())


def _is_constant(values: NDArray[Any]) -> bool:
    return bool((values == values[:1]).all())


def _agrees_with_order(
    table: MappedTable, name: str, values: NDArray[Any], is_same_episode: BoolArray
) -> bool:
    """Whether the step or time column `values` is consistent with the current row order.

    If another column gives the order, a step counter must not decrease, and a time is not checked.
    Otherwise `values` must increase within each episode, without a gap.
    """
    is_order_known = any(map(table.has_role, ("time", "step", "next_observation")))
    has_step_name = find_step_rank(name) is not None
    if is_order_known and not has_step_name:
        return True
    if values.dtype.kind not in "fiubmM":  # neither numbers nor times
        return False
    intervals = timestamps.compute_intervals(values)[is_same_episode]
    if is_order_known:
        return bool((intervals >= 0).all())
    return bool(
        intervals.min() > 0 and intervals.max() <= timestamps.GAP_FACTOR * np.median(intervals)
    )
