"""Episode indexing, discounted sums and n-step segments, for multi-step methods.

`ends` is always a boolean tensor of shape (rows,) that is true on each episode's last row.
A segment is up to `length` consecutive steps of one episode.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from offsweep.algorithms.learner import Batch, Task


def get_episode_indices(ends: Tensor) -> Tensor:
    """Return the zero-based index of each row's episode, with shape (rows,)."""
    return ends.cumsum(0) - ends.long()


def get_last_rows(ends: Tensor) -> Tensor:
    """Return, for each row, the index of its episode's last row, with shape (rows,)."""
    return ends.nonzero()[get_episode_indices(ends), 0]


def get_timesteps(ends: Tensor) -> Tensor:
    """Return each row's zero-based timestep within its episode, with shape (rows,)."""
    row_indices = torch.arange(len(ends))
    is_episode_start = pad(ends[:-1], (1, 0), value=True)
    return row_indices - (row_indices * is_episode_start).cummax(0).values


def get_segment_ends(ends: Tensor, length: int) -> Tensor:
    """Split episodes every `length` steps, and return a (rows,) mask of the segments' last rows."""
    return ends | (get_timesteps(ends) % length == length - 1)


def compute_discounted_sum(values: Tensor, discount: float, ends: Tensor) -> Tensor:
    """Return yₜ = valuesₜ + discount · yₜ₊₁ within each episode, with shape (rows,)."""
    # A parallel scan: each iteration doubles the number of rows that are summed.
    coefficients, offset = discount * ~ends, 1
    while coefficients.any():
        values = values + coefficients * pad(values[offset:], (0, offset))
        coefficients = coefficients * pad(coefficients[offset:], (0, offset))
        offset *= 2
    return values


def split_into_segments(task: Task, length: int, **extra_columns: Tensor) -> Batch:
    """Split the task's episodes into consecutive segments of at most `length` steps.

    Args:
        task: The task whose `data` and `ends` are split.
        length: The maximum number of steps in a segment.
        **extra_columns: Additional columns of shape (rows, ...) to split in the same way.

    Returns:
        `action`, `reward`, `terminal` and `extra_columns`, each (segments, steps, ...); `path`,
        the observations, (segments, steps + 1, obs_dim); and `valid`, (segments, steps), which
        is 0 where a short segment is padded and 1 elsewhere.
    """
    end_rows = get_segment_ends(task.ends, length).nonzero()  # (segments, 1), inclusive
    start_rows = pad(end_rows[:-1] + 1, (0, 0, 1, 0))  # prepends row 0
    max_length = int((end_rows - start_rows).max()) + 1
    unclipped_rows = start_rows + torch.arange(max_length)
    rows = unclipped_rows.minimum(end_rows)
    columns = task.select_columns("action", "reward", "terminal") | extra_columns
    return {name: column[rows] for name, column in columns.items()} | {
        "path": torch.cat([task.data["obs"][start_rows], task.data["next_obs"][rows]], dim=1),
        "valid": (unclipped_rows <= end_rows).float(),
    }
