"""Conversion of per-step rows into transitions, with their terminals, timeouts and returns."""

from dataclasses import dataclass

import numpy as np

from offsweep.core.errors import InputError
from offsweep.data.dataset import BoolArray, Dataset, IndexArray
from offsweep.policy import Array


@dataclass(frozen=True)
class RowArrays:
    """Validated arrays of equal length. Row i holds step i's observation, action and reward."""

    observations: Array
    actions: Array
    rewards: Array
    terminals: BoolArray
    ends: BoolArray
    """True on each row that is known to be the last of its episode, whether terminal or not."""
    next_observations: Array | None = None
    has_next: BoolArray | None = None
    """True on the rows whose entry in `next_observations` is valid. None means all rows."""
    log_probs: Array | None = None


def assemble_dataset(rows: RowArrays) -> Dataset:
    """Build a `Dataset` in which no transition crosses an episode boundary.

    An episode end that is not terminal is a timeout. A timeout row is kept only if its next
    observation is stored. A terminal row is always kept, because the Bellman target does not
    bootstrap from its next observation.
    """
    ends = rows.ends | rows.terminals
    is_unfinished = not ends[-1]  # the data stops in the middle of its last episode
    ends[-1] = True
    episode_starts = np.concatenate([[0], np.flatnonzero(ends[:-1]) + 1])
    returns = np.add.reduceat(rows.rewards, episode_starts, dtype=np.float64)

    next_observations = rows.next_observations
    if next_observations is None:
        next_rows = np.arange(len(ends)) + ~ends  # i + 1, or i itself at an episode's end
        is_dropped = ends & ~rows.terminals
    elif next_observations.shape != rows.observations.shape:
        raise InputError(
            f"next observations have {next_observations.shape[1]} dimensions, "
            f"but observations have {rows.observations.shape[1]}"
        )
    else:
        is_dropped = (
            np.zeros_like(ends) if rows.has_next is None else ~rows.has_next & ~rows.terminals
        )
    if is_dropped.all():
        raise InputError("no episode has two rows, so there is no transition to learn from")

    ends[:-1] |= is_dropped[1:]  # the row before a dropped row now ends its episode
    kept_rows = ~is_dropped if is_dropped.any() else slice(None)
    note = (
        f"Dropped the last row of {is_dropped.sum():,} episode(s) that timed out, "
        "because its next observation is not stored."
    )
    return Dataset(
        observations=rows.observations[kept_rows],
        actions=rows.actions[kept_rows],
        rewards=rows.rewards[kept_rows],
        next_observations=(
            rows.observations[next_rows[kept_rows]]
            if next_observations is None
            else next_observations[kept_rows]
        ),
        terminals=rows.terminals[kept_rows],
        timeouts=(ends & ~rows.terminals)[kept_rows],
        log_probs=None if rows.log_probs is None else rows.log_probs[kept_rows],
        returns=returns,
        unfinished=is_unfinished,
        notes=[note] if is_dropped.any() else [],
    )


def compute_episode_steps(ends: BoolArray) -> IndexArray:
    """Return each row's index within its episode. `ends` flags the episodes' last rows."""
    rows = np.arange(len(ends))
    is_first = np.append(True, ends[:-1])
    steps: IndexArray = rows - np.maximum.accumulate(np.where(is_first, rows, 0))
    return steps


def infer_timeouts(terminals: BoolArray, max_episode_steps: int) -> BoolArray:
    """Flag every `max_episode_steps`-th row of an episode, for data that marks only terminals."""
    timeouts: BoolArray = (compute_episode_steps(terminals) + 1) % max_episode_steps == 0
    return timeouts
