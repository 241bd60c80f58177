"""A dataset with random column names, row order and end markers is read correctly or rejected."""

from collections import Counter

import numpy as np
import pytest

import offsweep
from offsweep import InputError
from tests.orchestrator.data.pendulum_data import FORMATS, select_rows, write_columns

DATASET_COUNT = 60
FLAG_ROLES = ("terminal", "timeout", "first", "last")
NAMES_BY_ROLE = {
    "observation": ["obs", "observations", "state"],
    "next": ["next_{}", "{}_next", "new_{}"],
    "action": ["action", "actions", "act"],
    "episode": ["episode", "episode_index", "traj_id", "eps_id", "EpisodeId", "trial", "run_no"],
    "step": ["step", "t", "timestep", "frame_index", "time", "tick"],
    "terminal": ["terminal", "is_terminal", "terminated", "terminations", "crashed", "dones"],
    "timeout": ["timeouts", "truncated", "truncations", "hit_time_limit"],
    "first": ["is_first", "episode_starts", "reset"],
    "last": ["is_last", "episode_terminals", "done", "end_flag"],
}
DISTRACTOR_NAMES = [
    *("action_log_prob", "state_value", "action_mean", "obs_quality", "action_noise"),
    *("episode_return", "humidity", "q_value", "next_action", "advantage"),
]


def simulate_episodes(rng):
    """Return (states, actions, rewards, is_terminal) per episode of a rotating linear system.

    Each episode starts far from the previous final state, so that a reset is detectable.
    """
    obs_dim, episodes, state = rng.integers(2, 5), [], None
    drift = rng.normal(0, 0.03, (obs_dim, obs_dim))  # drift − driftᵀ generates a rotation
    for _ in range(rng.integers(5, 9)):
        length = rng.integers(15, 40)
        actions = rng.uniform(-1, 1, (length, 1))
        offset = rng.choice([-1, 1], obs_dim) * rng.uniform(1, 2, obs_dim)
        states = [offset if state is None else state - np.copysign(offset, state)]
        for action in actions:
            state = states[-1] + states[-1] @ (drift - drift.T) + 0.05 * action
            states.append(state)
        rewards = rng.uniform(1, 2, length)
        arrays = (np.array(values, "f4") for values in (states, actions, rewards))
        episodes.append((*arrays, rng.random() < 0.5))
    return episodes


def build_columns_by_role(episodes, has_reset_rows):
    """Return role → column. A reset row is a vector environment's step between two episodes."""
    rows = []
    for index, (states, actions, rewards, is_terminal) in enumerate(episodes):
        for step, (action, reward) in enumerate(zip(actions, rewards, strict=True)):
            is_last = step == len(rewards) - 1
            flags = is_last and is_terminal, is_last and not is_terminal, step == 0, is_last
            rows.append((states[step], states[step + 1], action, reward, index, step, *flags))
        if has_reset_rows and index + 1 < len(episodes):
            reset = states[-1], episodes[index + 1][0][0], actions[0], np.float32(0)
            rows.append((*reset, index, len(rewards), False, False, False, False))
    roles = ("observation", "next", "action", "reward", "episode", "step", *FLAG_ROLES)
    return dict(zip(roles, map(np.array, zip(*rows, strict=True)), strict=True))


def build_columns(episodes, rng):
    """Return (columns, whether they include next observations).

    The columns suffice to recover the episodes, but offsweep may not recognise their names.
    """
    fault = rng.choice(["none", "reset rows", "shifted flags"], p=[0.7, 0.15, 0.15])
    values = build_columns_by_role(episodes, fault == "reset rows")
    end_roles = ["timeout", "last"] + ["first", "episode", "step"] * int(fault == "none")
    roles = {"observation", "action", "terminal", str(rng.choice(end_roles))}
    roles |= {role for role in ("next", "episode", "step") if rng.random() < 0.4}
    if fault == "shifted flags":
        shift = rng.choice([-1, 1])
        values |= {role: np.roll(values[role], shift) for role in ("terminal", "timeout", "last")}
    names = {role: str(rng.choice(NAMES_BY_ROLE[role])) for role in NAMES_BY_ROLE if role in roles}
    if "next" in names:
        names["next"] = names["next"].format(names["observation"])
    columns = {name: values[role] for role, name in names.items()} | {"reward": values["reward"]}
    row_count = len(values["reward"])
    for name in rng.choice(DISTRACTOR_NAMES, rng.integers(3), replace=False):
        columns[str(name)] = rng.normal(size=row_count)

    orders = [np.arange(row_count)] * 2  # the original order is twice as likely as any other
    if roles & {"step", "next"}:
        interleaved = np.argsort(values["step"], kind="stable")
        orders += [orders[0][::-1], rng.permutation(row_count), interleaved]
    columns = {str(name): columns[name] for name in rng.permutation(list(columns))}
    return select_rows(columns, orders[rng.integers(len(orders))]), "next" in roles


def assert_matches_episodes(dataset, episodes, has_next):
    """Allow any episode order, and a dropped timeout row if no next observation is stored."""
    assert len(dataset.returns) == dataset.ends.sum() == len(episodes)
    expected_returns = [rewards.sum(dtype="f8") for _, _, rewards, _ in episodes]
    assert sorted(dataset.returns) == pytest.approx(sorted(expected_returns))
    episode_by_first_reward = {episode[2][0]: episode for episode in episodes}
    for rows in np.split(np.arange(len(dataset)), np.flatnonzero(dataset.ends)[:-1] + 1):
        states, actions, rewards, is_terminal = episode_by_first_reward[dataset.rewards[rows[0]]]
        transition_count = len(rows)
        assert transition_count >= len(rewards) - (not has_next and not is_terminal)
        assert np.array_equal(dataset.observations[rows], states[:transition_count])
        assert np.array_equal(dataset.actions[rows], actions[:transition_count])
        assert np.array_equal(dataset.rewards[rows], rewards[:transition_count])
        assert dataset.terminals[rows[-1]] == is_terminal
        transition_count -= is_terminal  # a terminal row's next observation is arbitrary
        assert np.array_equal(
            dataset.next_observations[rows[:transition_count]], states[1 : transition_count + 1]
        )


def check_random_dataset(seed, file_format):
    """Return "read" for a correct load, or "rejected" for an error with a column and a fix."""
    rng = np.random.default_rng([seed, FORMATS.index(file_format)])
    episodes = simulate_episodes(rng)
    columns, has_next = build_columns(episodes, rng)
    try:
        dataset = offsweep.data.load(write_columns(columns, file_format))
    except InputError as error:
        message = str(error)
        assert "columns." in message or "resets: " in message, message
        assert any(name in message for name in columns), message
        return "rejected"
    try:
        assert_matches_episodes(dataset, episodes, has_next)
    except (AssertionError, KeyError) as error:
        raise AssertionError(f"seed {seed}: {list(columns)}: {dataset.notes}") from error
    return "read"


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_random_dataset_is_read_correctly_or_rejected(file_format):
    outcomes = Counter(check_random_dataset(seed, file_format) for seed in range(DATASET_COUNT))
    assert outcomes["read"] >= 0.35 * DATASET_COUNT
    assert outcomes["rejected"] > 0
