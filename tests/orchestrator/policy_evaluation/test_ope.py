"""`ope`, and `tune`'s selection by fitted Q evaluation (FQE), end to end.

`glide` is a point-mass environment whose policy values are known. In a report's `estimates`, `raw`
is the estimate, `error` its standard error, `doubt` its rejection reason, and `value` the estimate
unless it was rejected. `truth` is the simulated value, and `logged_value` the behaviour policy's.
The estimator `least_gain` is a lower confidence bound on the improvement over the behaviour policy.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import offsweep
from offsweep.policy import Policy
from offsweep.policy_evaluation.reliability import get_rejection_reason
from offsweep.policy_evaluation.results import OPEResults
from offsweep.reporting.statistics.aggregates import add_comparison_values
from offsweep.tuning.search import _replace_returns_with_estimates
from tests import glide
from tests.support import disable_ray, read_commit_records, run_cli, run_in_process, save_spec, tiny

GAMMA = 0.7
FAST_FQE_SETTINGS = {"steps": 500, "hidden": [32, 32], "critic_lr": 5e-3}

MEMORISER_SOURCE = """
from offsweep.algorithms.stages import Algorithm

class Memoriser(Algorithm):
    def stages(self):
        return self.stage("memorise", "memoriser:build_learner", metrics=[])

def build_learner(task):
    '''In each state, move towards the dataset's action if its reward was 1, or else away.'''
    import torch
    from offsweep.algorithms.learner import Learner

    offsets = 0.3 * task.data["action"] * (2 * task.data["reward"][:, None] - 1)
    actor = [task.data["obs"].T @ offsets, torch.zeros(1)]
    return Learner({"actor": actor}, task.data, [])
"""
MEMORISER = {"memoriser": {"use": "memoriser.py:Memoriser", "normalise": False}}


@pytest.fixture(autouse=True)
def shorten_noise_estimation(monkeypatch):
    monkeypatch.setattr("offsweep.data.quality.action_noise.BC_UPDATE_COUNT", 600)


def build_spec(data, algorithms, env=None, **overrides):
    dataset = {"name": "glide", "data": data, "action_bounds": [-2, 2], "env": env}
    settings = {"steps": 400, "snapshots": 0, "batch_size": 128}
    settings |= {"actor_lr": 2e-3, "critic_lr": 5e-3}
    return tiny(datasets=[dataset], algorithms=algorithms, gamma=GAMMA, **settings) | overrides


def sweep_and_evaluate(spec, **ope_settings):
    """Return the report, and its estimates indexed by algorithm and estimator."""
    run_in_process(spec)
    with disable_ray():
        report = offsweep.ope("store", settings=FAST_FQE_SETTINGS | ope_settings, quiet=True)
    return report, report.estimates.set_index(["algorithm", "estimator"])


def list_stage_names():
    return [record.identity["name"] for record in read_commit_records("store").values()]


def test_on_a_noisy_dataset_estimates_are_accurate_and_only_a_better_policy_gets_the_verdict_yes():
    high_alpha = {"use": "td3_bc", "tau": 0.05, "alpha": 20}
    algorithms = {"bc": {}, "awr": {"temperature": 2}, "high_alpha": high_alpha}
    report, estimates = sweep_and_evaluate(
        build_spec(glide.collect_dataset(5000), algorithms, glide.ENV_SPEC)
    )

    for run in report.runs.itertuples():
        policy_path = Path(f"{run.run}.safetensors")
        offsweep.export("store", run.run, policy_path)
        exact_value = glide.compute_mean_return(Policy.from_bytes(policy_path.read_bytes()), GAMMA)
        row = estimates.loc[run.algorithm, "fqe"]
        assert row["truth"] == pytest.approx(exact_value, abs=3 * row["truth_error"])
        # high_alpha's actions are out of distribution, so its estimate is rejected.
        expected = np.nan if run.algorithm == "high_alpha" else exact_value
        assert row["value"] == pytest.approx(expected, rel=0.1, nan_ok=True)
    estimates = estimates.drop("model_rollout", level="estimator")
    accepted = estimates.loc[["bc", "awr"]].dropna(subset="error")
    assert len(accepted) == 2 * 5  # policies × importance sampling estimators
    standard_errors = np.hypot(accepted["error"], accepted["truth_error"])
    assert (abs(accepted["value"] - accepted["truth"]) < 3 * standard_errors).all()

    verdicts = estimates.groupby("algorithm")["verdict"].first().to_dict()
    assert verdicts == {"bc": "cannot tell", "awr": "yes", "high_alpha": "cannot tell"}
    rejected = estimates.loc["high_alpha"].drop("fqe")
    assert rejected["value"].isna().all() and (rejected["ess"] < 30).all()
    stage_names = list_stage_names()
    # Only awr gets the held-out test ("held_out"), for which its 2 training stages are retrained on
    # half of the episodes ("on_half").
    assert (stage_names.count("on_half"), stage_names.count("held_out")) == (2, 1)

    assert "discounted returns (γ = 0.7)" in report.ope_lines[0]
    # The dataset's noise is 0.5, which is 0.25 once actions in [−2, 2] are normalised to [−1, 1].
    assert (
        "noise of standard deviation 0.25" in report.page_html and "True value" in report.page_html
    )
    assert "estimates" in report.figures
    pd.testing.assert_frame_equal(
        pd.read_parquet(f"{report.output_directory}/estimates.parquet"), report.estimates
    )


def test_a_policy_that_overfits_the_reward_noise_fails_the_held_out_test():
    Path("memoriser.py").write_text(MEMORISER_SOURCE)
    rng = np.random.default_rng(0)
    states = np.eye(600)
    action = 0.2 * rng.standard_normal(600)
    data = {"obs": states, "next_obs": states, "action": action, "terminal": np.ones(600, bool)}
    data |= {"reward": rng.integers(2, size=600), "log_prob": norm.logpdf(action, scale=0.2)}
    spec = tiny(datasets=[{"data": data, "action_bounds": [-1, 1]}], algorithms=MEMORISER)
    _, estimates = sweep_and_evaluate(spec, steps=1)

    facts = {
        record.identity["name"]: record.facts for record in read_commit_records("store").values()
    }
    # "weighted" is the in-sample importance sampling stage.
    assert facts["weighted"]["least_gain"] > 0 > facts["held_out"]["held_out_gain"]
    assert estimates.loc["memoriser", "least_gain"]["value"] < 0
    assert set(estimates["verdict"]) == {"cannot tell"}


def test_a_dataset_of_one_episode_gets_no_held_out_test():
    """The held-out half would be empty.

    Equal rewards make the in-sample bound non-negative, so only the sample size prevents the test.
    """
    rng = np.random.default_rng(0)
    action = 0.2 * rng.standard_normal(300)
    data = {"obs": rng.standard_normal((300, 2)), "action": action, "reward": np.ones(300)}
    data |= {"episode": np.zeros(300, int), "log_prob": norm.logpdf(action, scale=0.2)}
    spec = tiny(datasets=[{"data": data, "action_bounds": [-1, 1]}], algorithms={"bc": {}})
    report, estimates = sweep_and_evaluate(spec, steps=1)

    bound = estimates.loc["bc", "least_gain"]
    assert bound["raw"] >= 0
    assert "effective sample size is below 30" in bound["doubt"]
    assert "held_out" not in list_stage_names() and not report.analysis_failures


@pytest.mark.parametrize("extra_columns", [{}, {"log_prob": np.zeros(1000)}])
def test_on_a_deterministic_dataset_only_fqe_of_the_bc_policy_is_accepted(extra_columns):
    algorithms = {"bc": {"actor_lr": 1e-3, "steps": 800}, "td3_bc": {"alpha": 100}}
    data = glide.collect_dataset(100, noise=0) | extra_columns
    report, estimates = sweep_and_evaluate(build_spec(data, algorithms))
    assert list(estimates["value"].dropna().index) == [("bc", "fqe")]
    bc_row = estimates.loc["bc", "fqe"]
    assert bc_row["value"] == pytest.approx(bc_row["logged_value"], rel=0.05)
    assert "actions are out of distribution" in estimates.loc["td3_bc", "fqe"]["doubt"]
    assert "behaviour policy is deterministic" in estimates.loc["bc", "dr"]["doubt"]
    advice = "To enable importance sampling, collect data with Gaussian noise"
    assert any(line.startswith(advice) for line in report.ope_lines)


def test_the_ope_command_exits_0_on_a_deterministic_dataset_and_a_rerun_recomputes_nothing(
    monkeypatch, tmp_path
):
    run_in_process(save_spec(tiny(algorithms={"td3_bc": {}})))
    result = run_cli("ope", "store", "--set", "steps=20", "--set", "hidden=[8]")
    monkeypatch.undo()  # the command had the default step counts
    monkeypatch.chdir(tmp_path)
    records_before = read_commit_records("store")
    assert result.returncode == 0, result.stderr
    assert "FQE rejected for 1 run(s)" in result.stdout and "log_prob column" in result.stdout
    reason = "the behaviour policy is deterministic, so importance sampling is undefined"
    assert reason in result.stdout
    with disable_ray():
        report = offsweep.ope("store", settings={"steps": 20, "hidden": [8]})
    assert read_commit_records("store") == records_before
    assert all(line in result.stdout for line in report.ope_lines)


def test_skipped_runs_are_reported_and_unknown_settings_are_rejected():
    run_in_process(tiny(seeds=2), stop_before=lambda node: node.seed == 1)
    with pytest.raises(offsweep.InputError, match="gama is not a setting of ope; did you mean"):
        offsweep.ope("store", settings={"gama": 0.9})
    with disable_ray():
        report = offsweep.ope("store", settings={"steps": 4, "critic_lr": 1e30}, quiet=True)
    text = " ".join(report.ope_lines)
    assert "1 of 2 runs had no policy" in text and "numbers were not finite" in text
    assert report.estimates["value"].isna().all() and not report.analysis_failures


def test_without_a_simulator_tune_selects_by_fqe_and_reports_weak_evidence():
    tune_options = {"confirmation_seeds": 6, "fqe": FAST_FQE_SETTINGS | {"steps": 150}}
    algorithms = {"awr": {"temperature": [100.0, 0.5, 10.0], "steps": 150, "actor_lr": 0.01}}
    spec = build_spec(glide.collect_dataset(40), algorithms, tune=tune_options, steps=5)
    with disable_ray():
        report = offsweep.tune(spec, "store")
    assert report.conclusion[0].startswith("Verdict: cannot tell. Fitted Q evaluation selected")
    assert "weak evidence" in report.conclusion[1]
    values = report.estimates.query("role == 'selection'").set_index("algorithm")["raw"]
    assert values.drop("awr(temperature=1.0)").idxmax() == "awr(temperature=0.5)"
    assert report.winning_spec["algorithms"]["awr"]["temperature"] == 0.5


def test_out_of_distribution_actions_at_the_start_of_long_episodes_are_detected():
    is_first = np.arange(4000) % 1000 == 0
    obs = np.c_[is_first, np.sin(np.arange(4000))]
    data = {"obs": obs, "action": obs[:, 1] / 9, "reward": obs[:, 1], "episode": is_first.cumsum()}
    # This actor matches the dataset's actions, except in each episode's first step.
    Path("memoriser.py").write_text(
        MEMORISER_SOURCE.replace('task.data["obs"].T @ offsets', "torch.tensor([[0.2], [1 / 9]])")
    )
    spec = tiny(datasets=[{"data": data, "action_bounds": [-1, 1]}], algorithms=MEMORISER)
    _, estimates = sweep_and_evaluate(spec, steps=1, gamma=0.9)
    assert "actions are out of distribution" in estimates.loc["memoriser", "fqe"]["doubt"]


def test_an_fqe_estimate_that_has_not_converged_is_rejected():
    # The state persists, and only long episodes cost anything, so a constant Q is far off.
    obs = np.repeat(np.tile([1.0, *[0.0] * 9], 20), np.tile([20, *[1] * 9], 20))
    terminal = (obs == 0) | (np.cumsum(obs) % 20 == 0)
    data = {"obs": obs, "next_obs": obs, "action": obs / 2, "reward": -obs, "terminal": terminal}
    dataset = {"data": data, "action_bounds": [-1, 1], "resets": "marked"}
    spec = tiny(datasets=[dataset], steps=200, actor_lr=0.01)
    _, estimates = sweep_and_evaluate(spec, steps=2, gamma=0.9)
    true_value = -(1 - 0.9**20) / (1 - 0.9) / 10
    row = estimates.loc["bc", "fqe"]
    assert row["raw"] < 1.5 * true_value and "has not converged" in row["doubt"]
    _, estimates = sweep_and_evaluate(spec, steps=600, gamma=0.9)
    assert estimates.loc["bc", "fqe"]["value"] == pytest.approx(true_value, rel=0.15)


def test_a_diverged_fqe_estimate_ranks_last_in_a_search():
    # "possible" is the range of possible returns, and "stray" the relative action MSE.
    facts = {"possible": [0, 500], "stray": 2.7, "has_log_probs": False, "noise": 0}
    values = [6e9, 250, 200]  # of the runs a, b and c; a's estimate has diverged
    reasons = [get_rejection_reason("fqe", facts | {"fqe": value}) for value in values]
    estimates = pd.DataFrame({"run": list("abc"), "raw": values, "doubt": reasons})
    runs = pd.DataFrame({"run": list("abc"), "dataset": "log", "status": "done"})
    ranked = add_comparison_values(
        _replace_returns_with_estimates(runs, OPEResults(estimates, [], []), "fqe")
    )
    assert list(ranked.sort_values("value")["run"]) == list("acb")  # worst first
