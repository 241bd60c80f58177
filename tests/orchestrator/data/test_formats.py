"""Writing episodes in any format and loading them gives the same transitions."""

import itertools
import os
import warnings
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

import offsweep
from offsweep import InputError
from offsweep.data.sources import resolve_source

MINARI_IDS = (f"test/random{i}-v0" for i in itertools.count())


def make_random_episodes(seed, episode_specs):
    """Return one episode for each (step count, is terminal) in `episode_specs`."""
    rng = np.random.default_rng(seed)
    obs_dim, action_dim = rng.integers(1, 13), rng.integers(1, 4)
    return [
        {
            "obs": (rng.normal(size=(steps + 1, obs_dim)) * 10.0 ** rng.integers(-6, 6)).astype(
                "f4"
            ),
            "action": rng.uniform(-1, 1, (steps, action_dim)).astype("f4"),
            "reward": rng.normal(size=steps).astype("f4"),
            "terminal": (np.arange(steps) == steps - 1) & terminal,
        }
        for steps, terminal in episode_specs
    ]


def flatten_episodes(episodes, has_next_obs):
    """Concatenate the episodes into arrays with D4RL's names."""
    parts = [
        {
            "observations": episode["obs"][:-1],
            "actions": episode["action"],
            "rewards": episode["reward"],
            "terminals": episode["terminal"],
            # Set on every last row: a terminal flag takes precedence over a timeout.
            "timeouts": np.arange(len(episode["reward"])) == len(episode["reward"]) - 1,
            "next_observations": episode["obs"][1:],
        }
        for episode in episodes
    ]
    keys = [key for key in parts[0] if has_next_obs or key != "next_observations"]
    return {key: np.concatenate([part[key] for part in parts]) for key in keys}


def make_wide_frame(episodes, has_next_obs):
    """Return one scalar per column, sorted by name, with episode ids instead of timeouts."""
    arrays = flatten_episodes(episodes, has_next_obs)
    timeouts = arrays.pop("timeouts")
    columns = {"episode": np.cumsum(timeouts) - timeouts}
    for key, array in arrays.items():
        columns |= (
            {key: array}
            if array.ndim == 1
            else {f"{key}_{i}": column for i, column in enumerate(array.T)}
        )
    return pd.DataFrame(columns).sort_index(axis=1)


def save_hdf5(arrays, path="log.hdf5"):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return str(path)


def write_hdf5(episodes, has_next_obs):
    return save_hdf5(flatten_episodes(episodes, has_next_obs))


def write_legacy_hdf5(episodes, has_next_obs):
    """Write float64 arrays, with rewards and flags of shape (N, 1)."""
    arrays = flatten_episodes(episodes, has_next_obs)
    return save_hdf5(
        {key: array.astype("f8").reshape(len(array), -1) for key, array in arrays.items()}
    )


def write_npz(episodes, has_next_obs):
    np.savez_compressed("log.npz", **flatten_episodes(episodes, has_next_obs))
    return "log.npz"


def write_parquet(episodes, has_next_obs):
    make_wide_frame(episodes, has_next_obs).to_parquet("log.parquet")
    return "log.parquet"


def write_parquet_of_lists(episodes, has_next_obs):
    pd.DataFrame(
        {key: list(array) for key, array in flatten_episodes(episodes, has_next_obs).items()}
    ).to_parquet("log.parquet")
    return "log.parquet"


def write_csv(episodes, has_next_obs):
    make_wide_frame(episodes, has_next_obs).to_csv("log.csv", index=False)
    return "log.csv"


def write_european_csv(episodes, has_next_obs):
    table = make_wide_frame(episodes, has_next_obs).rename(columns=str.upper)
    table.to_csv("log.csv", sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    return "log.csv"


def make_arrays_entry(episodes, has_next_obs):
    return {"data": flatten_episodes(episodes, has_next_obs)}


def make_frame_entry(episodes, has_next_obs):
    return {"data": make_wide_frame(episodes, has_next_obs)}


def write_minari(episodes, has_next_obs, data_format="hdf5", **options):
    buffers = [
        EpisodeBuffer(
            observations=episode["obs"] if has_next_obs else episode["obs"][:-1],
            actions=episode["action"],
            rewards=list(episode["reward"]),
            terminations=list(episode["terminal"]),
            truncations=list(flatten_episodes([episode], has_next_obs=False)["timeouts"]),
        )
        for episode in episodes
    ]
    spaces = {
        "observation_space": gym.spaces.Box(-np.inf, np.inf, episodes[0]["obs"].shape[1:]),
        "action_space": gym.spaces.Box(-1, 1, episodes[0]["action"].shape[1:]),
    }
    with warnings.catch_warnings(action="ignore"):  # Minari warns of missing optional metadata
        minari_dataset = minari.create_dataset_from_buffers(
            next(MINARI_IDS), buffers, data_format=data_format, **spaces | options
        )
    return f"minari:{minari_dataset.id}"


WRITERS = [
    *(write_hdf5, write_legacy_hdf5, write_npz, write_parquet, write_parquet_of_lists),
    *(write_csv, write_european_csv, make_arrays_entry, make_frame_entry, write_minari),
]
EPISODE_SPECS = st.lists(st.tuples(st.integers(1, 6), st.booleans()), max_size=5)


@pytest.mark.parametrize("write_episodes", WRITERS)
@pytest.mark.parametrize("has_next_obs", [True, False])
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), episode_specs=EPISODE_SPECS)
def test_every_format_gives_the_same_transitions(write_episodes, has_next_obs, seed, episode_specs):
    episodes = make_random_episodes(seed, [(3, False), *episode_specs])
    expected = []
    for episode in episodes:
        # Without stored next observations, the last row of a timeout is dropped, and a terminal
        # row has its own observation as a placeholder.
        is_last_row_dropped = not has_next_obs and not episode["terminal"][-1]
        transition_count = len(episode["reward"]) - is_last_row_dropped
        for step in range(transition_count):
            next_observation = (
                episode["obs"][step + 1]
                if has_next_obs or not episode["terminal"][step]
                else episode["obs"][step]
            )
            timeout = step == transition_count - 1 and not episode["terminal"][step]
            expected.append(
                [
                    *episode["obs"][step],
                    *episode["action"][step],
                    episode["reward"][step],
                    *next_observation,
                    episode["terminal"][step],
                    timeout,
                ]
            )

    dataset = offsweep.data.load(write_episodes(episodes, has_next_obs))
    actual_columns = [
        dataset.observations,
        dataset.actions,
        dataset.rewards,
        dataset.next_observations,
        dataset.terminals,
        dataset.timeouts,
    ]
    assert np.array_equal(np.column_stack(actual_columns), expected)
    assert dataset.returns == pytest.approx(
        [episode["reward"].sum(dtype="f8") for episode in episodes]
    )


def test_the_content_hash_depends_only_on_the_transitions_and_action_bounds():
    def compute_hash(ref, action_high=1):
        source = ref if isinstance(ref, dict) else {"ref" if ":" in ref else "path": ref}
        return offsweep.data.load(source | {"action_bounds": [-1, action_high]}).content_hash()

    episodes = make_random_episodes(0, [(5, True), (4, False)])
    [expected_hash] = {
        compute_hash(write_episodes(episodes, has_next_obs=True)) for write_episodes in WRITERS
    }
    assert compute_hash(write_hdf5(episodes, has_next_obs=True), action_high=2) != expected_hash
    episodes[1]["reward"][2] += 1
    assert compute_hash(write_hdf5(episodes, has_next_obs=True)) != expected_hash


def make_counting_episode(steps):
    """Return an episode whose observation, action and reward all equal the step index."""
    step_indices = np.arange(steps + 1, dtype="f4")[:, None]
    return {
        "obs": step_indices,
        "action": step_indices[:-1],
        "reward": step_indices[:-1, 0],
        "terminal": np.zeros(steps, bool),
    }


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_observations_are_aligned_with_their_actions(data_format):
    dataset = offsweep.data.load(
        write_minari([make_counting_episode(4)] * 2, has_next_obs=True, data_format=data_format)
    )
    rows = np.hstack([dataset.observations, dataset.actions, dataset.next_observations])
    assert rows.tolist() == [[step, step, step + 1] for step in range(4)] * 2


def test_minari_episodes_without_a_final_observation_drop_a_transition_with_a_note():
    info = offsweep.data.info(write_minari([make_counting_episode(4)] * 2, has_next_obs=False))
    # Each episode keeps 3 of its 4 transitions. Its return, 0 + 1 + 2 + 3, includes all 4 rewards.
    assert (info["transitions"], info["episodes"], info["mean_return"]) == (6, 2, 6)
    assert "Dropped the last row of 2 episode(s)" in info["notes"][0]


def record_minari_dataset(env, name):
    """Store three episodes of random actions as a Minari dataset, and return `minari:NAME`."""
    buffers = []
    for seed in range(3):
        env.action_space.seed(seed)
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):  # until terminated or truncated
            action = env.action_space.sample()
            obs, *outcome, _ = env.step(action)
            observations.append(obs)
            steps.append((action, *outcome))
        fields = ["actions", "rewards", "terminations", "truncations"]
        columns = dict(zip(fields, map(list, zip(*steps, strict=True)), strict=True))
        buffers.append(EpisodeBuffer(observations=observations, **columns))
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(name, buffers, env)
    return f"minari:{name}"


def test_a_minari_dataset_supplies_its_environment():
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1", g=3.0, max_episode_steps=40), 0, 5)
    source = resolve_source(record_minari_dataset(env, "test/low-gravity-v0"))
    spaces = source.environment.get_spaces()
    assert (source.environment.kwargs, spaces.max_episode_steps, spaces.action_high) == (
        {"g": 3.0},
        40,
        5,
    )
    findings = offsweep.data.check(source.entry)
    [replay] = [finding for finding in findings if finding.topic == "replay"]
    assert replay.level == "ok"
    assert "minari:test/low-gravity-v0" in list(offsweep.data.available()["id"])


def test_a_minari_dataset_with_an_unregistered_entry_point_is_rejected():
    ref = record_minari_dataset(gym.make("Pendulum-v1"), "test/tampered-v0")
    path = Path(os.environ["MINARI_DATASETS_PATH"], "test/tampered-v0/data/metadata.json")
    path.write_text(path.read_text().replace("gymnasium.envs.classic_control.pendulum:", "os:"))
    with pytest.raises(InputError, match="is not registered"):
        offsweep.data.load(ref)
    dataset = offsweep.data.load({"ref": ref, "env": "Pendulum-v1"})
    assert len(dataset) == 3 * 200  # episodes × steps


def test_minari_with_discrete_actions_is_rejected():
    with pytest.raises(InputError, match="action space is Discrete"):
        offsweep.data.load(
            {"ref": record_minari_dataset(gym.make("CartPole-v1"), "test/pole-v0"), "env": None}
        )


def test_without_timeouts_episodes_end_at_the_step_limit_or_a_terminal():
    arrays = flatten_episodes([make_counting_episode(2300)], has_next_obs=False)
    del arrays["timeouts"]
    arrays["terminals"][199] = True
    dataset = offsweep.data.load(save_hdf5(arrays))
    # The terminal, two timeouts 1000 steps apart, and the end of the file. The last three are one
    # row early, because a final row with no next observation is dropped.
    assert dataset.observations[dataset.ends, 0].tolist() == [199, 1198, 2198, 2298]
    assert dataset.returns.tolist() == [
        sum(range(*bounds)) for bounds in itertools.pairwise([0, 200, 1200, 2200, 2300])
    ]
    assert dataset.unfinished
    assert dataset.mean_return == dataset.returns[:3].mean()
