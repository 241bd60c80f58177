"""The files of d3rlpy and imitation, whose arrays do not have one row per step.

The files of d3rlpy 1, Stable-Baselines and RLlib are ordinary tables with conventional names.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offsweep.core.errors import InputError, prefix_errors
from offsweep.data import field_validation
from offsweep.data.tabular.tables import Column, InputTable, is_text, wrap_in_memory_data

DISCRETE_ACTIONS_MESSAGE = "the actions are discrete; only continuous actions are supported"
LZ4_BASE64_PREFIX = "BCJNG"  # the magic number of an LZ4 frame, with which RLlib packs a pickle


def convert_library_layout(table: InputTable, max_episode_steps: int | None) -> InputTable:
    """Return `table` with one row per step, if it has a library's layout, or else unchanged."""
    names = set(table.names)
    is_d3rlpy_1 = {"discrete_action", "episode_terminals"} <= names
    if is_d3rlpy_1 and _read_by_name(table, "discrete_action").all():
        raise InputError(DISCRETE_ACTIONS_MESSAGE)
    if {"num_episodes", "actions_0", "terminated_0"} <= names:
        return _convert_d3rlpy(table)
    if {"obs", "acts", "terminal", "indices"} <= names:
        return _convert_imitation(table, max_episode_steps)
    return table


def check_not_pickled(name: str, column: Column) -> None:
    """Raise InputError for a column that RLlib has compressed."""
    if is_text(column) and len(column) and column[0].as_py().startswith(LZ4_BASE64_PREFIX):
        raise InputError(
            f"{name} holds compressed pickles, and pickles are never loaded; have RLlib write the "
            "data with output_compress_columns=[]"
        )


def _convert_d3rlpy(table: InputTable) -> InputTable:
    """Convert d3rlpy 2's `observations_I`, `actions_I`, `rewards_I` and `terminated_I`."""
    arrays = dict(zip(table.names, table.read_columns(range(len(table.names))), strict=True))
    # A tuple observation has one array per element J, named `observations_I_J`.
    suffixes = [""] if "observations_0" in arrays else []
    while f"observations_0_{len(suffixes)}" in arrays and "observations_0" not in arrays:
        suffixes.append(f"_{len(suffixes)}")
    episodes = []
    for index in range(int(arrays["num_episodes"])):
        with prefix_errors(f"episode {index}"):
            try:
                episodes.append(_convert_d3rlpy_episode(arrays, index, suffixes or [""]))
            except KeyError as error:
                raise InputError(f"the file has no array {error.args[0]}") from None
    if not episodes:
        raise InputError("num_episodes is 0")
    try:
        columns = {name: np.concatenate([rows[name] for rows in episodes]) for name in episodes[0]}
    except ValueError as error:
        raise InputError(f"the episodes have different dimensions: {error}") from None
    return wrap_in_memory_data(columns)


def _convert_d3rlpy_episode(
    arrays: dict[str, Any], index: int, observation_suffixes: Sequence[str]
) -> dict[str, NDArray[Any]]:
    names = [f"observations_{index}{suffix}" for suffix in observation_suffixes]
    observation_parts = [field_validation.validate_matrix(name, arrays[name]) for name in names]
    actions, rewards = arrays[f"actions_{index}"], arrays[f"rewards_{index}"]
    _check_continuous(actions)
    field_validation.check_lengths(
        {"actions": len(actions), "rewards": len(rewards)}
        | {name: len(arrays[name]) for name in names}
    )
    is_last = np.arange(len(actions)) == len(actions) - 1
    return {
        "observations": np.hstack(observation_parts),
        "actions": actions,
        "rewards": rewards,
        "terminals": is_last & bool(arrays[f"terminated_{index}"]),
        "episode_ends": is_last,
    }


def _convert_imitation(table: InputTable, max_episode_steps: int | None) -> InputTable:
    """Convert trajectories of T actions and T + 1 observations. `infos`, a pickle, is not read."""
    observations, actions, indices, is_done = (
        _read_by_name(table, name) for name in ("obs", "acts", "indices", "terminal")
    )
    _check_continuous(actions)
    is_done = field_validation.validate_flags("terminal", is_done)
    lengths = np.diff([0, *indices.astype(np.intp), len(actions)])
    if lengths.min() < 1 or len(lengths) != len(is_done):
        raise InputError(
            f"indices should split the {len(actions):,} rows of acts into the {len(is_done):,} "
            "trajectories that terminal has"
        )
    if len(observations) != len(actions) + len(lengths):
        raise InputError(
            f"obs has {len(observations):,} rows, but should have one for each of the "
            f"{len(actions):,} actions and {len(lengths):,} trajectories"
        )
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    observation_rows = np.arange(len(actions)) + episodes
    is_last = np.append(np.diff(episodes) > 0, True)
    has_timed_out = _infer_time_limit_ends(lengths, is_done, max_episode_steps)
    columns = {
        "obs": observations[observation_rows],
        "next_obs": observations[observation_rows + 1],
        "acts": actions,
        "terminal": is_last & is_done[episodes],
        "timeout": is_last & (has_timed_out | ~is_done)[episodes],
    }
    if "rews" in table.names:
        columns["rews"] = _read_by_name(table, "rews")
    note = (
        f"imitation's terminal is also set at a time limit, so {has_timed_out.sum():,} episode(s) "
        f"of {lengths.max():,} steps count as timeouts. If not, set columns.terminal: terminal."
    )
    return replace(
        wrap_in_memory_data(columns),
        layout={"action": "acts", "reward": "rews", "done": "terminal"},
        notes=[note] if has_timed_out.any() else [],
    )


def _infer_time_limit_ends(
    lengths: NDArray[np.intp], is_done: NDArray[np.bool_], max_episode_steps: int | None
) -> NDArray[np.bool_]:
    """Flag the longest episodes, if they reach `max_episode_steps` or several have that length.

    imitation's rollouts set `terminal` on every episode. Any other file has set it deliberately.
    """
    is_longest: NDArray[np.bool_] = lengths == lengths.max()
    is_time_limit = is_longest.sum() > 1 or lengths.max() == max_episode_steps
    return is_longest & (is_time_limit and is_done.all())


def _read_by_name(table: InputTable, name: str) -> NDArray[Any]:
    return np.asarray(table.read_column(table.names.index(name)))


def _check_continuous(actions: NDArray[Any]) -> None:
    if actions.dtype.kind in "iub":
        raise InputError(DISCRETE_ACTIONS_MESSAGE)
