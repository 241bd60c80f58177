"""The files of d3rlpy, Stable-Baselines, imitation and RLlib are read with no options."""

import base64
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import offsweep
from offsweep import InputError

# In an episode that starts at n, the observations count up from n, and each action equals its own.
STARTS, LENGTHS, IS_TERMINAL = [0, 10, 20], [3, 2, 3], [False, True, False]
OBSERVATIONS = [np.arange(n, n + T + 1, dtype="f4")[:, None] for n, T in zip(STARTS, LENGTHS)]  # noqa: B905
ACTIONS = np.concatenate([observations[:-1] for observations in OBSERVATIONS])
IS_LAST = np.isin(ACTIONS[:, 0], [2, 11, 22])
# Rows of (observation, action, next observation, terminal).
ALL_TRANSITIONS = [[n, n, n + 1, n == 11] for n in (0, 1, 2, 10, 11, 20, 21, 22)]
# Without the final observations, a timeout's row is dropped, and a terminal repeats its own.
STORED_TRANSITIONS = [[n, n, n + (n != 11), n == 11] for n in (0, 1, 10, 11, 20, 21)]


def load_transitions(ref):
    dataset = offsweep.data.load(ref)
    assert dataset.returns.tolist() == [3, 2, 3]
    columns = dataset.observations, dataset.actions, dataset.next_observations, dataset.terminals
    return np.column_stack(columns).tolist()


def save_hdf5(arrays):
    with h5py.File("log.h5", "w") as file:
        file.update(arrays)
    return "log.h5"


def make_d3rlpy_1_arrays():
    return {
        "observations": ACTIONS,
        "actions": ACTIONS,
        "rewards": np.ones(8),
        "terminals": 1.0 * (ACTIONS[:, 0] == 11),
        "episode_terminals": 1.0 * IS_LAST,
        "discrete_action": False,
        "version": "1.0",
    }


def make_d3rlpy_2_arrays(observation_suffixes=("",)):
    arrays = {"columns": ["observations", "actions"], "num_episodes": 3, "version": "2.1"}
    for index, observations in enumerate(OBSERVATIONS):
        for suffix in observation_suffixes:
            arrays[f"observations_{index}{suffix}"] = observations[:-1]
        arrays[f"actions_{index}"] = observations[:-1]
        arrays[f"rewards_{index}"] = np.ones((LENGTHS[index], 1))
        arrays[f"terminated_{index}"] = IS_TERMINAL[index]
    return arrays


def save_imitation(**overrides):
    arrays = {
        "obs": np.concatenate(OBSERVATIONS),
        "acts": ACTIONS,
        "rews": np.ones(8),
        "infos": np.array([{}] * 8),  # a pickle
        "terminal": IS_TERMINAL,
        "indices": [3, 5],
    }
    np.savez("log.npz", **arrays | overrides)
    return "log.npz"


def test_d3rlpy():
    assert load_transitions(save_hdf5(make_d3rlpy_1_arrays())) == STORED_TRANSITIONS
    assert load_transitions(save_hdf5(make_d3rlpy_2_arrays())) == STORED_TRANSITIONS
    tuple_observations = offsweep.data.load(save_hdf5(make_d3rlpy_2_arrays(["_0", "_1"])))
    assert tuple_observations.observations.tolist() == [[n, n] for n, *_ in STORED_TRANSITIONS]


def test_stable_baselines():
    np.savez(
        "log.npz",
        obs=ACTIONS,
        actions=ACTIONS,
        rewards=np.ones(8),
        episode_returns=LENGTHS,
        episode_starts=np.roll(IS_LAST, 1),
    )
    assert load_transitions("log.npz") == [[n, n, n + 1, False] for n in (0, 1, 10, 20, 21)]


def test_imitation():
    assert load_transitions(save_imitation()) == ALL_TRANSITIONS


def test_imitations_terminal_flag_at_the_time_limit_is_a_timeout():
    path = save_imitation(terminal=[True] * 3)
    assert load_transitions(path) == ALL_TRANSITIONS
    overridden = offsweep.data.load({"path": path, "columns": {"terminal": "terminal"}})
    assert overridden.terminals.tolist() == IS_LAST.tolist()


def save_rllib(**overrides):
    """Write two parts. As in RLlib, a worker's episodes alternate in chunks."""
    columns = {
        "eps_id": np.repeat(["a9f", "b07", "c1e"], LENGTHS),
        "agent_id": pa.nulls(8),
        "module_id": pa.nulls(8),
        "obs": ACTIONS.tolist(),
        "actions": ACTIONS.tolist(),
        "rewards": np.ones(8),
        "new_obs": (ACTIONS + 1).tolist(),
        "terminateds": ACTIONS[:, 0] == 11,
        "truncateds": IS_LAST & (ACTIONS[:, 0] != 11),
        "action_dist_inputs": np.ones((8, 2)).tolist(),
        "action_logp": -np.ones(8),
        "weights_seq_no": np.arange(8) // 4,
    }
    table = pa.table(columns | overrides)
    for index, rows in enumerate([[0, 1, 3, 5], [2, 4, 6, 7]]):
        directory = Path(f"rllib/pendulum-v1/run-000001-0000{index + 1}")
        directory.mkdir(parents=True, exist_ok=True)
        pq.write_table(table.take(rows), directory / "0_000000_000000.parquet")
    return "rllib"


def test_rllib():
    assert load_transitions(save_rllib()) == ALL_TRANSITIONS


@pytest.mark.parametrize(
    ("save_file", "message"),
    [
        (lambda: save_hdf5(make_d3rlpy_1_arrays() | {"discrete_action": True}), "are discrete"),
        (lambda: save_hdf5(make_d3rlpy_2_arrays() | {"actions_0": [[1]] * 3}), "are discrete"),
        (
            lambda: save_hdf5(make_d3rlpy_2_arrays() | {"num_episodes": 4}),
            "no array observations_3",
        ),
        (
            lambda: save_hdf5(make_d3rlpy_2_arrays() | {"observations_0": np.ones((3, 1, 8, 8))}),
            "images are not supported",
        ),
        (lambda: save_imitation(acts=np.arange(8)), "are discrete"),
        (lambda: save_imitation(obs=ACTIONS), "obs has 8 rows"),
        (lambda: save_imitation(indices=[5, 3]), "indices should split"),
        (
            lambda: save_rllib(obs=[base64.b64encode(pa.compress(b"pickle", "lz4")).decode()] * 8),
            "obs holds compressed pickles.*output_compress_columns",
        ),
    ],
)
def test_an_unsupported_file_is_rejected(save_file, message):
    with pytest.raises(InputError, match=message):
        offsweep.data.load(save_file())
