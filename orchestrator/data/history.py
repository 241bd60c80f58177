"""The dataset key `history`, which replaces each observation by a window of the episode's past."""

from dataclasses import replace

import numpy as np

from offsweep.core.errors import InputError
from offsweep.core.observations import (
    advance_history,
    get_padding_action,
    list_default_names,
    list_history_names,
)
from offsweep.data import field_validation
from offsweep.data.dataset import Dataset, IndexArray
from offsweep.data.transitions import compute_episode_steps
from offsweep.policy import Array


def stack_history(dataset: Dataset, length: int) -> Dataset:
    """Return `dataset` with histories of `length` observations. See `core.observations`."""
    if length == 1:
        return dataset
    if not dataset.has_ordered_episodes:
        raise InputError(
            "history needs the rows of whole episodes, but most rows are unrelated to the previous "
            "one; omit history, or name the columns that order them under columns.episode and "
            "columns.step"
        )
    history_dim = length * (dataset.obs_dim + dataset.action_dim) - dataset.action_dim
    field_validation.check_size(2 * 4 * len(dataset) * history_dim)  # two float32 arrays
    histories = gather_histories(dataset, length, np.arange(len(dataset)))
    next_histories = advance_history(histories, dataset.actions, dataset.next_observations)
    observation_names = dataset.observation_names or list_default_names(
        "observations", dataset.obs_dim
    )
    action_names = dataset.action_names or list_default_names("actions", dataset.action_dim)
    return replace(
        dataset,
        observations=histories,
        next_observations=next_histories,
        observation_names=list_history_names(observation_names, action_names, length),
    )


def gather_histories(dataset: Dataset, length: int, rows: IndexArray) -> Array:
    """Return the history of each of `rows`."""
    padding_action = np.zeros(dataset.action_dim, np.float32)
    if dataset.action_bounds:
        padding_action = get_padding_action(*dataset.action_bounds)
    steps, blocks = compute_episode_steps(dataset.ends)[rows], []
    for lag in range(length - 1, 0, -1):
        past_rows = rows - np.minimum(lag, steps)
        is_padding = (steps < lag)[:, None]
        past_actions = np.where(is_padding, padding_action, dataset.actions[past_rows])
        blocks += [dataset.observations[past_rows], past_actions]
    return np.concatenate([*blocks, dataset.observations[rows]], axis=1, dtype=np.float32)
