"""`diagnose` on problems whose true action gradient is known.

In a report's `critics`, `*_slope` is a mean gradient norm, `truth_*` is about the rank correlation
with the simulator, and `left_out` lists the skipped measurements. `seeing_error` and `blind_error`
are the held-out TD errors with and without the action input.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offsweep
from offsweep.data.sources import resolve_source
from offsweep.diagnosis import simulator_probe
from offsweep.diagnosis.gradients import compute_returns_to_go
from offsweep.diagnosis.report_section import MEASUREMENT_COLUMNS
from offsweep.diagnosis.verdict import decide_verdict
from offsweep.simulation.vector_env import make_vector_env
from tests import glide
from tests.orchestrator.diagnosis import systems
from tests.orchestrator.diagnosis.systems import collect_dataset
from tests.support import disable_ray, read_commit_records, run_cli, run_in_process, tiny

SYSTEMS_MODULE = systems.__name__
FIXED_CRITICS = {
    "fixed": {"use": f"{SYSTEMS_MODULE}:FixedCritic", "gradient_scale": [1.0, 0.0, -1.0]}
}
TRAINED_CRITIC = {"phased": {"critic_steps": 500, "critic_lr": 0.01, "tau": 0.1}}


@pytest.fixture(autouse=True)
def shorten_noise_estimation(monkeypatch):
    monkeypatch.setattr("offsweep.data.quality.action_noise.BC_UPDATE_COUNT", 300)


def build_spec(algorithms, data, sign=None, env_class="RotationEnv", **overrides):
    """Return a spec for `data`. It has a simulator only if `sign` (see systems.py) is given."""
    dataset = {"data": data, "action_bounds": [-1, 1]}
    if sign:
        env_id = f"{SYSTEMS_MODULE}:{env_class}"
        dataset["env"] = {"id": env_id, "kwargs": {"sign": sign}, "max_episode_steps": 20}
    return tiny(datasets=[dataset], algorithms=algorithms, gamma=0.5, steps=10) | overrides


def sweep_and_diagnose(spec, store="store"):
    run_in_process(spec, store)
    with disable_ray():
        return offsweep.diagnose(store, quiet=True)


@pytest.mark.parametrize("noise", [0, 0.4])
def test_a_correct_critic_is_trusted_and_a_state_only_or_negated_one_is_not(noise):
    spec = build_spec(FIXED_CRITICS, collect_dataset(noise=noise), sign=1)
    correct, state_only, negated = sweep_and_diagnose(spec).critics.iloc
    assert (correct["verdict"], correct["left_out"]) == ("trusted", "")
    assert state_only["verdict"] == "not trusted"
    assert state_only["reason"] == "The critic ignores its action input."
    assert negated["verdict"] == "not trusted"
    assert "wrong sign" in negated["reason"]

    # ∇ₐQ = ACTION_GAIN = (1, −0.5) and ∇ₛQ = (1, 0), so ‖∇ₐQ‖² = 1.25 and ‖∇Q‖² = 2.25.
    assert correct["action_slope"] == pytest.approx(math.sqrt(1.25))
    assert (correct["state_slope"], correct["lipschitz"]) == pytest.approx((1, 1.5))
    assert correct["truth_correlation"] == pytest.approx(1, abs=0.01)
    assert negated["truth_correlation"] == pytest.approx(-1, abs=0.01)
    assert correct["predicted_change"] == pytest.approx(correct["true_change"], rel=0.01)


def test_only_a_simulator_distinguishes_two_environments_with_the_same_dataset():
    data = collect_dataset()
    np.testing.assert_equal(data, collect_dataset(sign=-1))
    algorithms = {"fixed": FIXED_CRITICS["fixed"] | {"gradient_scale": 1.0}} | TRAINED_CRITIC
    without_simulator = sweep_and_diagnose(build_spec(algorithms, data, seeds=2)).critics
    # The first two rows are the two seeds of the fixed critic.
    assert list(without_simulator["verdict"][:2]) == ["consistent, but cannot tell"] * 2
    assert all("cannot tell" in verdict for verdict in without_simulator["verdict"])
    assert all("the dataset has no simulator" in text for text in without_simulator["left_out"])

    # These sweeps share the store, so they diagnose the same critics.
    with_positive_sign = sweep_and_diagnose(build_spec(algorithms, data, sign=1, seeds=2)).critics
    with_negative_sign = sweep_and_diagnose(build_spec(algorithms, data, sign=-1, seeds=2)).critics
    assert (with_positive_sign["verdict"][0], with_negative_sign["verdict"][0]) == (
        "trusted",
        "not trusted",
    )
    assert list(with_positive_sign["truth_correlation"]) == pytest.approx(
        list(-with_negative_sign["truth_correlation"])
    )


def test_a_noisy_dataset_identifies_the_actions_effect_without_a_simulator():
    data = collect_dataset(noise=0.4)
    [critic] = sweep_and_diagnose(build_spec(TRAINED_CRITIC, data)).critics.iloc
    assert critic["verdict"] == "supported by the logs"
    # A state-only critic's TD error is at least the reward variance that the action noise causes:
    # ‖ACTION_GAIN‖² = 1.25 times the uniform noise's variance 0.4² / 3, summed over 2 critics.
    assert critic["blind_error"] == pytest.approx(2 * 1.25 * 0.4**2 / 3, rel=0.25)
    assert critic["seeing_error"] < critic["blind_error"] / 10

    # The noise is uniform over a width of 0.8 in each of the 2 action dimensions.
    data_with_log_probs = data | {"log_prob": np.full(len(data["obs"]), -2 * np.log(0.8))}
    report = sweep_and_diagnose(build_spec(TRAINED_CRITIC, data_with_log_probs), "other")
    assert list(report.critics["verdict"]) == ["trusted"]


@pytest.mark.parametrize(("noise", "expected"), [(0.5, "identified"), (0, "unidentified")])
def test_the_ensembles_jacobian_is_right_only_if_the_action_is_identified(
    noise, expected, monkeypatch
):
    monkeypatch.setattr("offsweep.planning.dynamics_planner.MIN_DEFAULT_STEPS", 150)
    env = {"id": f"{SYSTEMS_MODULE}:RestorableGlide", "max_episode_steps": 10}
    dataset = {"name": "glide", "data": glide.collect_dataset(100, noise), "env": env}
    report = sweep_and_diagnose(tiny(datasets=[dataset]))
    rows = report.identifiability
    assert list(rows["verdict"]) == [expected] * 2
    assert list(rows["jacobian_error"] < 0.1) == [expected == "identified"] * 2
    assert "jacobian_glide" in report.figures
    if noise:  # each action is a velocity, so it alone explains the change of its position
        [record] = [
            record
            for record in read_commit_records("store").values()
            if "true_jacobian" in record.facts
        ]
        np.testing.assert_allclose(record.facts["true_jacobian"], np.eye(2), atol=0.01)


def test_agreeing_critics_are_not_trusted_on_a_deterministic_dataset():
    measurements = dict.fromkeys(MEASUREMENT_COLUMNS, np.nan)
    measurements |= {"action_slope": 1, "state_slope": 1}
    measurements |= {"twin_agreement": 1, "seed_agreement": 1, "refit_agreement": 1}
    measurements |= {"blind_ratio_low": 100, "has_log_probs": True, "noise": 0.001}
    assert decide_verdict(measurements).verdict == "consistent, but cannot tell"
    noisy_simulation = {
        "truth_low": -0.1,
        "truth_high": 0.1,
        "repeatability": 0.02,
        "repeatability_low": -0.1,
    }
    assert "too noisy to decide" in decide_verdict(measurements | noisy_simulation).reason


def test_returns_to_go_stop_at_episode_ends_and_are_nan_where_truncated():
    columns = {
        "end": np.array([0, 1, 0, 0, 1]),
        "reward": np.array([1, 2, 4, 4, 4], np.float32),
        "terminal": np.array([0, 1, 0, 0, 0], np.float32),
    }
    # The second episode is truncated. γ² ≤ NEGLIGIBLE_DISCOUNT, so a return needs two steps, which
    # only the last row lacks.
    np.testing.assert_allclose(
        compute_returns_to_go(columns, gamma=0.1), [1.2, 2, 4.44, 4.4, np.nan]
    )


def test_the_report_gives_the_reason_for_each_skipped_measurement():
    report = sweep_and_diagnose(tiny())
    assert report.critics.empty
    assert "No critic has finished in this sweep" in report.diagnosis_lines[0]
    # "strays" is the table of action RMSEs.
    assert [table.name for table in report.tables if table.section == "critics"] == ["strays"]

    spec = build_spec(
        {"phased": {}}, collect_dataset(), sign=1, env_class="UnrestorableRotationEnv"
    )
    run_in_process(spec, "other", stop_before=lambda node: node.name == "actor")
    with disable_ray():
        assert "1 of 1 runs are unfinished" in "".join(offsweep.diagnose("other").diagnosis_lines)
    report = sweep_and_diagnose(spec, "other")
    assert "cannot be restored from an observation" in "".join(report.diagnosis_lines)


def test_a_stored_environment_id_cannot_call_an_arbitrary_function():
    run_in_process(build_spec({"phased": {}}, collect_dataset(), sign=1))
    record_paths = Path("store/done").iterdir()
    [path] = [path for path in record_paths if '"name": "evaluation"' in path.read_text()]
    record = json.loads(path.read_text())
    record["identity"]["settings"]["environment"] |= {"id": "os:mkdir", "kwargs": {"path": "made"}}
    path.write_text(json.dumps(record))
    with disable_ray():
        assert "os:mkdir is not a Gymnasium class" in "".join(
            offsweep.diagnose("store").diagnosis_lines
        )
    assert not Path("made").exists()


@pytest.mark.slow
def test_diagnose_shares_stages_recomputes_nothing_on_a_rerun_and_adds_a_report_section():
    algorithms = {"phased_gp": {"beta": [0, 1]}, "td3_bc": {}}
    run_in_process(tiny(algorithms=algorithms, gamma=0.8))
    result = run_cli("diagnose", "store")
    assert result.returncode == 0
    assert "critic(beta=1.0)" in result.stdout
    stage_names = pd.Series(
        [record.identity["name"] for record in read_commit_records("store").values()]
    )
    # One probe per policy (BC and td3_bc), two retrainings for each of the three critics, and one
    # estimate of the dataset's action noise.
    assert stage_names.value_counts()[["probe", "refit", "logging_noise"]].tolist() == [2, 6, 1]

    records_before = read_commit_records("store")
    assert run_cli("diagnose", "store").stdout == result.stdout
    assert read_commit_records("store") == records_before
    report = offsweep.report("store")
    assert "action gradients be trusted?" in report.page_html
    assert "slopes" in report.figures  # the gradient norms against β
    assert list(report.critics["left_out"]) == [""] * 3
    pd.testing.assert_frame_equal(
        report.critics, pd.read_parquet("store/reports/sweep/critics.parquet")
    )


def test_a_mujoco_rollout_from_a_restored_state_reproduces_the_datasets_return():
    source = resolve_source({"ref": "det:halfcheetah-medium", "transitions": 1000})
    dataset = source.load_dataset()
    rows = [100, 500]
    vector_env = make_vector_env(replace(source.environment, max_episode_steps=5))
    initial_obs, actions = dataset.observations[rows], dataset.actions[rows]
    rewards = simulator_probe._simulate_rewards(
        vector_env, source.rollout_config.policy, initial_obs, actions, seeds=[0, 1]
    )
    discounts = 0.5 ** np.arange(5)
    returns = np.array(rewards) @ discounts
    expected = [dataset.rewards[row : row + 5] @ discounts for row in rows]
    assert returns == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_critic_with_gamma_near_zero_is_trusted_on_a_noisy_mujoco_dataset():
    """Covers state restoration, input normalisation and action scaling together."""
    dataset = {"ref": "det:halfcheetah-medium", "transitions": 20_000, "noise": 0.5}
    settings = {"critic_steps": 3000, "critic_lr": 0.003, "hidden": [64, 64], "batch_size": 256}
    spec = tiny(datasets=[dataset], algorithms={"phased": settings}, gamma=0.01)
    [critic] = sweep_and_diagnose(spec).critics.iloc
    assert critic["verdict"] == "trusted"
    assert critic["predicted_change"] == pytest.approx(critic["true_change"], rel=0.3)


def test_only_the_baseline_stages_that_train_a_q_network_are_diagnosed():
    algorithms = {name: {} for name in ("iql", "awr", "abm", "bear", "ensemble", "pg_approximate")}
    report = sweep_and_diagnose(build_spec(algorithms, collect_dataset(noise=0.4), steps=4))
    critics = report.critics.set_index("critic")
    # "expectiles" is iql's critic stage. awr trains only V.
    assert set(critics.index) == {"expectiles", "abm", "bear", "ensemble", "pg_approximate"}
    assert critics[["action_slope", "blind_error"]].notna().all(axis=None)
