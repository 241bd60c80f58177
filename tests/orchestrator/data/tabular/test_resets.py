"""Rows that cross a reset are dropped or rejected, and `offsweep.data.check` reports them.

A jump is a transition whose next observation has an outlying prediction error.
"""

import io
from functools import cache

import gymnasium as gym
import numpy as np
import pytest

import offsweep
from offsweep import InputError
from offsweep.data.quality import checks
from offsweep.data.readers import hdf5
from tests.orchestrator.data.pendulum_data import (
    EPISODE,
    EPISODE_COUNT,
    FORMATS,
    IS_FIRST,
    IS_LAST,
    ROW_COUNT,
    make_pendulum_columns,
    select_rows,
    simulate_pendulum,
    write_columns,
)
from tests.support import require_shared_file

FIELDS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


@pytest.fixture(autouse=True)
def skip_determinism_check(monkeypatch):
    """Skip the determinism check, which trains a network and is tested elsewhere."""
    monkeypatch.setattr(checks, "estimate_action_noise", lambda dataset: None)


@cache
def record_vector_environment(env_id, mode="NextStep"):
    envs = gym.make_vec(
        env_id,
        num_envs=1,
        vectorization_mode="sync",
        vector_kwargs={"autoreset_mode": mode},
        max_episode_steps=25,
    )
    envs.action_space.seed(0)
    observations, rows = envs.reset(seed=0)[0], []
    for _ in range(600):
        actions = envs.action_space.sample()
        next_observations, rewards, terminals, timeouts, _ = envs.step(actions)
        rows.append((observations, actions, rewards, next_observations, terminals, timeouts))
        observations = next_observations
    return dict(zip(FIELDS, map(np.concatenate, zip(*rows, strict=True)), strict=True))


@cache
def collect_columns(name):
    dataset = offsweep.data.load({"ref": f"det:{name}", "transitions": 3000, "noise": 0.1})
    return {field: getattr(dataset, field) for field in FIELDS}


def omit_columns(columns, *names):
    return {name: values for name, values in columns.items() if name not in names}


def get_episode_warnings(entry):
    findings = offsweep.data.check(entry)
    return [
        finding.message
        for finding in findings
        if (finding.topic, finding.level) == ("episodes", "warning")
    ]


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("omitted_names", [(), ("next_observations",)])
@pytest.mark.parametrize("env_id", ["Hopper-v5", "Pendulum-v1"])
def test_a_vector_environments_reset_rows_are_dropped(env_id, omitted_names, file_format):
    columns = record_vector_environment(env_id)
    is_reset = np.append(False, (columns["terminals"] | columns["timeouts"])[:-1])
    expected = select_rows(columns, ~is_reset)
    dataset = offsweep.data.load(write_columns(omit_columns(columns, *omitted_names), file_format))
    row_count = len(dataset)
    max_dropped_count = 1 if omitted_names else 0  # the last row then has no next observation
    assert len(expected["rewards"]) - row_count <= max_dropped_count
    for field in FIELDS[:-1]:  # all but timeouts, which the last row gains
        expected_values = expected[field][:row_count].astype("f4")
        np.testing.assert_array_equal(getattr(dataset, field), expected_values)


def test_reset_rows_are_dropped_from_shuffled_rows_and_rejected_in_a_subsample():
    columns = record_vector_environment("Hopper-v5")
    order = np.random.default_rng(0).permutation(600)
    dataset = offsweep.data.load({"data": select_rows(columns, order)})
    assert len(dataset) == np.count_nonzero(columns["rewards"]) < 600  # a reset row has reward 0
    with pytest.raises(InputError, match="cross a reset"):
        offsweep.data.load({"data": select_rows(columns, order[order % 2 == 0])})


@pytest.mark.parametrize("env_id", ["Hopper-v5", "Pendulum-v1"])
def test_a_timeout_whose_next_observation_is_the_reset_is_dropped(env_id):
    columns = record_vector_environment(env_id, "SameStep")
    spans_reset = columns["timeouts"] & ~columns["terminals"]
    dataset = offsweep.data.load({"data": columns})
    assert spans_reset.any()
    np.testing.assert_array_equal(dataset.actions, columns["actions"][~spans_reset])


def test_a_continuing_task_split_into_episodes_keeps_every_row():
    columns = select_rows(make_pendulum_columns(has_next=True), EPISODE == 0)
    dataset = offsweep.data.load({"data": columns | {"timeouts": np.arange(100) % 20 == 19}})
    assert (len(dataset), len(dataset.returns)) == (100, 5)


def test_reset_rows_without_a_jump_are_rejected_unless_the_entry_declares_them():
    # Ten episodes of five steps, each followed by a reset row (step 5) with reward 0.
    rng, step = np.random.default_rng(0), np.arange(60) % 6
    data = {"obs": rng.random(60), "action": step, "reward": step != 5, "timeout": step == 4}
    with pytest.raises(InputError, match=r"reward is 0 after each.*resets: next_step"):
        offsweep.data.load({"data": data})
    assert len(offsweep.data.load({"data": data, "resets": "next_step"})) == 50


def test_rlds_final_observation_rows_are_not_transitions():
    observations, actions, rewards, next_observations = simulate_pendulum()
    indices = np.flatnonzero(IS_LAST) + 1
    is_last = np.insert(np.zeros_like(IS_LAST), indices, True)
    data = {
        "observation": np.insert(observations, indices, next_observations[IS_LAST], axis=0),
        "action": np.insert(actions, indices, 0, axis=0),
        "reward": np.insert(rewards, indices, 0),
        "is_first": np.roll(is_last, 1),
        "is_last": is_last,
        "is_terminal": is_last,
    }
    dataset = offsweep.data.load({"data": data})
    np.testing.assert_array_equal(dataset.next_observations, next_observations)
    np.testing.assert_array_equal(dataset.terminals, IS_LAST)


def test_rows_that_hold_the_previous_action_are_rejected():
    data = make_pendulum_columns(is_first=IS_FIRST)
    data["actions"] = np.roll(data["actions"], 1, axis=0) * ~IS_FIRST[:, None]
    data["rewards"] = np.roll(data["rewards"], 1) * ~IS_FIRST
    with pytest.raises(InputError, match="0 wherever is_first is set"):
        offsweep.data.load({"data": data})


@pytest.mark.parametrize(("shift", "direction"), [(-1, "early"), (1, "late")])
@pytest.mark.parametrize("flag", ["timeouts", "terminals"])
@pytest.mark.parametrize("evidence", [{}, {"has_next": True}, {"episode": EPISODE}], ids=",".join)
def test_flags_shifted_by_one_row_are_rejected(shift, direction, flag, evidence):
    path = write_columns(
        make_pendulum_columns(**evidence, **{flag: np.roll(IS_LAST, shift)}), "hdf5"
    )
    with pytest.raises(InputError, match=f"{flag}.* one row {direction}.*resets: marked"):
        offsweep.data.load(path)
    assert f"one row {direction}" in get_episode_warnings(path)[0]


@pytest.mark.parametrize("shift", [-1, 1, 7])
def test_one_misplaced_flag_is_rejected(shift):
    timeouts = IS_LAST.copy()
    timeouts[[299, 299 + shift]] = False, True  # row 299 ends the third episode
    with pytest.raises(InputError, match=r"1 transition\(s\) cross a reset.*row 299"):
        offsweep.data.load({"data": make_pendulum_columns(timeouts=timeouts)})


def test_check_finds_unmarked_resets_between_pendulum_episodes():
    entry = {"data": make_pendulum_columns(), "resets": "marked"}
    jump_count = int(get_episode_warnings(entry)[0].split()[0])
    reset_count = EPISODE_COUNT - 1
    assert reset_count - 2 <= jump_count <= reset_count  # without a simulator, two may be missed
    is_final_row = np.arange(ROW_COUNT) == ROW_COUNT - 1
    entry = {"data": make_pendulum_columns(timeouts=is_final_row), "resets": "marked"}
    message = get_episode_warnings(entry | {"env": "Pendulum-v1"})[0]
    assert message.startswith(f"{reset_count} step(s) jump")


@pytest.mark.parametrize("has_environment", [False, True])
@pytest.mark.parametrize("task", ["Hopper", "Walker2d", "HalfCheetah"])
def test_check_warns_about_a_single_reset_but_not_about_ground_contacts(task, has_environment):
    columns = collect_columns(f"{task.lower()}-medium")
    entry = {"env": f"{task}-v4"} if has_environment else {}
    assert not get_episode_warnings(entry | {"data": columns})
    rows = np.r_[:100, :100]  # an episode's first 100 steps, and then the same again
    repeated_columns = omit_columns(select_rows(columns, rows), "next_observations")
    assert "after row 99" in get_episode_warnings(entry | {"data": repeated_columns})[0]


@pytest.mark.parametrize("entry", [{}, {"env": "Hopper-v4"}], ids=",".join)
@pytest.mark.parametrize("change", ["noise", "shuffle", "sample"])
def test_check_does_not_warn_about_noisy_or_shuffled_transitions(change, entry):
    columns, rng = collect_columns("hopper-medium"), np.random.default_rng(0)
    if change == "noise":
        observations = columns["observations"]
        noise = 0.05 * observations.std(axis=0) * rng.standard_normal(observations.shape)
        columns = omit_columns(columns, "next_observations") | {
            "observations": observations + noise
        }
    else:
        columns = select_rows(columns, rng.permutation(3000)[: 600 if change == "sample" else None])
    assert not get_episode_warnings(entry | {"data": columns})


def test_set_points_wrapped_angles_and_one_row_outliers_are_not_resets():
    step = np.arange(1000)
    angle, set_point = (0.05 * step) % (2 * np.pi), step // 100 % 2
    observations = np.column_stack([angle, np.sin(step / 30), np.cos(step / 40), set_point])
    observations[500] = 9
    data = {"obs": observations, "action": np.sin(step), "reward": np.ones(1000)}
    assert not get_episode_warnings({"data": data})


@pytest.mark.parametrize(
    "name", ["hopper-medium", "hopper-medium-replay", "walker2d-medium", "halfcheetah-medium"]
)
def test_real_d4rl_samples_are_read_unchanged_and_pass_the_replay_check(name):
    path = require_shared_file(f"d4rl_samples/{name}-v2.hdf5")
    task = {"hop": "Hopper", "wal": "Walker2d", "hal": "HalfCheetah"}[name[:3]]
    assert offsweep.data.load(path).content_hash() == hdf5.read_dataset(path).content_hash()
    findings = offsweep.data.check({"path": path, "env": f"{task}-v4", "physics": "d4rl"})
    assert [finding.level for finding in findings if finding.topic == "replay"] == ["ok"]
    # The only episode warning allowed is about one-row episodes, which the HalfCheetah sample has.
    assert all(
        "at most one" in finding.message
        for finding in findings
        if finding.level != "ok" and finding.topic == "episodes"
    )


def test_a_stored_dataset_round_trips_even_with_reset_rows():
    stored = offsweep.data.load(
        {"data": record_vector_environment("Hopper-v5"), "resets": "marked"}
    )
    file = io.BytesIO()
    hdf5.write_dataset(stored, file)
    dataset = hdf5.read_dataset(file)
    assert (len(dataset), dataset.content_hash()) == (600, stored.content_hash())


def test_a_done_flag_on_the_row_after_each_terminal_is_rejected():
    data = make_pendulum_columns(terminals=IS_LAST, dones=np.roll(IS_LAST, 1))
    with pytest.raises(InputError, match=r"terminals, dones mark two successive.*columns\.first"):
        offsweep.data.load({"data": data})
    dataset = offsweep.data.load({"data": data, "columns": {"first": "dones"}})
    assert len(dataset.returns) == EPISODE_COUNT
