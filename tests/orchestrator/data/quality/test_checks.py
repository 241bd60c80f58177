"""The findings of `offsweep.data.check` on valid datasets and on datasets with one known defect."""

import numpy as np
import pytest

import offsweep
from examples.pendulum.record import compute_swing_up_torque
from tests.support import record_pendulum_table


@pytest.fixture(scope="module")
def table():
    """Return 30 episodes of 200 rows, from a deterministic policy."""
    return record_pendulum_table(30)


def get_findings(entry, topic):
    return [finding for finding in offsweep.data.check(entry) if finding.topic == topic]


def get_levels(entry, topic):
    return {finding.level for finding in get_findings(entry, topic)}


def get_message(entry, topic):
    return " ".join(finding.message for finding in get_findings(entry, topic))


def test_valid_dataset_passes_every_check(table):
    findings = offsweep.data.check({"data": table, "env": "Pendulum-v1"})
    assert {finding.topic: finding.level for finding in findings} == {
        "reading": "note",
        **dict.fromkeys(
            ["determinism", "history", "columns", "bounds", "episodes", "rewards", "replay"], "ok"
        ),
    }


def test_checks_are_skipped_without_an_environment_or_enough_rows(table):
    findings = offsweep.data.check({"data": table[:300]})
    assert [finding.topic for finding in findings if finding.level == "skipped"] == [
        "determinism",
        "history",
        "bounds",
        "replay",
    ]


def test_stochastic_behaviour_policy_is_detected():
    rng = np.random.default_rng(0)
    noisy_table = record_pendulum_table(
        30, lambda obs: float(np.clip(compute_swing_up_torque(obs) + rng.normal(0, 0.2), -2, 2))
    )
    assert get_levels({"data": noisy_table}, "determinism") == {"warning"}


def test_behaviour_policy_with_hidden_state_is_detected(table):
    # The policy uses obs_2, the angular velocity, so dropping that column hides part of its input.
    assert get_levels({"data": table.drop(columns="obs_2")}, "determinism") == {"warning"}


@pytest.mark.parametrize(("noise", "level"), [(0, "ok"), (0.1, "warning")])
def test_det_dataset_is_distinguished_from_its_noisy_variant(noise, level):
    entry = {"ref": "det:hopper-medium", "transitions": 30_000, "noise": noise}
    assert get_levels(entry, "determinism") == {level}


def test_constant_and_nearly_constant_columns_are_named(table):
    short_table = table[:400].assign(obs_3=3.0, obs_4=1e-5 * table["obs_0"])
    message = get_message({"data": short_table}, "columns")
    assert message.startswith("Constant: obs_3. Nearly constant: obs_4")


def test_actions_outside_the_bounds_are_counted(table):
    short_table = table[:400].assign(action=np.where(np.arange(400) == 7, 2.5, 0))
    message = get_message({"data": short_table, "env": "Pendulum-v1"}, "bounds")
    # 398 transitions: the last row of each of the 2 episodes has no next observation.
    assert (
        "1 of 398 actions lie outside the bounds. The first is action = 2.5 in transition 7"
        in message
    )


def test_unmarked_reset_is_detected():
    ramp = np.arange(400) % 200  # returns to 0 after row 199, with no column to mark that
    message = get_message({"data": {"obs": ramp, "action": ramp, "reward": ramp}}, "episodes")
    assert "suggests an unmarked reset; the first is transition 199" in message


def test_timeouts_labelled_as_terminals_are_detected(table):
    # A constant action skips the slow determinism check.
    mislabelled_table = table.assign(terminal=table["time"] == table["time"].max(), action=0)
    assert "If that is a time limit" in get_message({"data": mislabelled_table}, "episodes")


@pytest.mark.parametrize(("reward_bonus", "level"), [(0, "warning"), (20, "ok")])
def test_negative_rewards_with_terminals_cause_a_warning(table, reward_bonus, level):
    short_table = table[:400].assign(
        terminal=np.arange(400) == 199, reward=table["reward"] + reward_bonus
    )
    assert get_levels({"data": short_table}, "rewards") == {level}


def test_replay_detects_different_dynamics_and_delayed_rewards(table):
    delayed_table = table[:400].assign(reward=np.roll(table["reward"][:400], 1))
    for data in record_pendulum_table(2, g=9.0), delayed_table:
        assert get_levels({"data": data, "env": "Pendulum-v1"}, "replay") == {"warning"}


@pytest.mark.parametrize("task", ["Hopper", "Walker2d", "HalfCheetah"])
def test_replay_distinguishes_d4rl_physics_from_current_physics(task):
    offsweep.data.collect(f"{task}-v4", f"{task.lower()}-medium", 400, "d4rl.hdf5", physics="d4rl")
    entry = {"path": "d4rl.hdf5", "env": f"{task}-v4"}
    assert get_levels(entry, "replay") == {"ok"}
    assert get_message(entry | {"physics": "current"}, "replay").endswith(
        "The dataset replays better with physics: d4rl."
    )
