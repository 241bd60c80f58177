"""From a PI controller's log to a recommendation, checked on the plant of `examples/tank`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offsweep
from examples.tank import plant
from offsweep.policy import Policy
from offsweep.policy_evaluation import rollout_reliability as rules
from offsweep.policy_evaluation.recommendation import format_recommendation, rank_policies
from offsweep.policy_evaluation.results import COLUMNS
from tests import glide
from tests.support import disable_ray, run_in_process, tiny

DYNAMICS_SETTINGS = {"dynamics_hidden": [32, 32], "dynamics_batch_size": 128, "dynamics_steps": 800}
OPE_SETTINGS = DYNAMICS_SETTINGS | {"steps": 10, "hidden": [8]}
NEVER_SATURATING_ERROR, SATURATING_ERROR = 3, 8  # the largest initial error, in °C


@pytest.fixture(autouse=True)
def set_analysis_steps(monkeypatch):
    monkeypatch.setattr("offsweep.data.quality.action_noise.BC_UPDATE_COUNT", 3)
    monkeypatch.setattr("offsweep.planning.dynamics_planner.MIN_DEFAULT_STEPS", 500)


def run_on_tank(max_initial_error, noise_std=0.0, decimals=9, **algorithms):
    """Return the report after `ope`, and each algorithm's (export metadata, true cost)."""
    rng = np.random.default_rng(0)

    def compute_power(obs):
        return plant.compute_pi_power(obs) + noise_std * rng.standard_normal((len(obs), 1))

    log = plant.simulate_episodes(compute_power, 200, 0, max_initial_error).round(decimals)
    columns = {"observation": plant.OBSERVATION_COLUMNS, "action": "power", "episode": "batch"}
    dataset = {"name": "tank", "data": log, "columns": columns, "action_bounds": [0, 10]}
    algorithms |= {"bc": {}, "model_based": DYNAMICS_SETTINGS}
    settings = {"steps": 800, "snapshots": 0, "batch_size": 128, "actor_lr": 3e-3}
    _, plan = run_in_process(tiny(datasets=[dataset], algorithms=algorithms, **settings))
    with disable_ray():
        report = offsweep.ope("store", settings=OPE_SETTINGS, quiet=True)
    exports = {}
    for run in plan.manifest.runs:
        path = Path(f"{run.id}.safetensors")
        metadata = offsweep.export("store", run.id, path)
        policy = Policy.from_bytes(path.read_bytes())
        cost = plant.compute_mean_cost(policy, max_initial_error=max_initial_error)
        exports[run.algorithm] = metadata, cost
    return report, exports


@pytest.mark.parametrize("decimals", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_a_linear_controller_is_unidentified_and_the_policy_stays_at_bc(decimals):
    report, exports = run_on_tank(NEVER_SATURATING_ERROR, decimals=decimals)
    [row] = report.identifiability.itertuples()
    assert (row.action, row.verdict) == ("power", "unidentified")
    assert row.suggested_noise == pytest.approx(0.14, abs=0.01)  # a quarter of 0.55 kW
    assert "standard deviation of 0.14 to power" in report.page_html
    assert exports["model_based"][1] == exports["bc"][1]
    assert report.conclusion[0].startswith("tank: keep your controller, since the dataset does not")
    assert report.estimates.query("estimator == 'model_rollout'")["value"].isna().all()
    assert "does not identify" in exports["model_based"][0]["warnings"][0]


@pytest.mark.parametrize(
    ("max_initial_error", "noise_std"), [(SATURATING_ERROR, 0), (NEVER_SATURATING_ERROR, 0.14)]
)
def test_saturation_or_the_suggested_noise_gives_a_better_policy(max_initial_error, noise_std):
    untrained = {"use": "bc", "steps": 1}
    report, exports = run_on_tank(max_initial_error, noise_std, untrained=untrained)
    assert list(report.identifiability["verdict"]) == ["identified"]
    pi_cost = plant.compute_mean_cost(plant.compute_pi_power, max_initial_error=max_initial_error)
    metadata, cost = exports["model_based"]
    assert cost < 0.9 * pi_cost and metadata["warnings"] == []

    ranking = report.recommendations.set_index("algorithm")
    assert list(ranking["status"].items()) == [
        ("model_based", "try first"),
        ("bc", "not shown to be better"),
        ("untrained", "unsafe"),
    ]
    best = ranking.loc["model_based"]
    assert best["value"] / best["logged_value"] == pytest.approx(cost / pi_cost, abs=0.07)
    assert report.conclusion[0].startswith(f"tank: try model_based, seed 0 (run {best['run']})")
    assert "marks it as unsafe" in exports["untrained"][0]["warnings"][0]


def test_before_ope_a_report_without_a_simulator_says_to_keep_the_controller():
    dataset = {"data": glide.collect_dataset(5), "action_bounds": [-2, 2]}
    run_in_process(tiny(datasets=[dataset]))
    [conclusion] = offsweep.report("store").conclusion
    assert conclusion.startswith("Keep your controller") and "`offsweep ope`" in conclusion


def test_tune_selects_by_model_rollouts_and_refuses_if_all_are_rejected():
    def tune_on(noise, out):
        dataset = {"data": glide.collect_dataset(100, noise), "action_bounds": [-2, 2]}
        entry = {"trust_radius": [0.05, 0.3], "gamma": 0.7, "policy_lr": 0.01, "actor_steps": 60}
        options = {"by": "model_rollout", "confirmation_seeds": 6}
        options["fqe"] = OPE_SETTINGS | {"dynamics_steps": 200, "steps": 1}
        algorithms = {"model_based": entry | DYNAMICS_SETTINGS | {"dynamics_steps": 100}}
        spec = tiny(datasets=[dataset], algorithms=algorithms, tune=options, snapshots=0)
        with disable_ray():
            return offsweep.tune(spec | {"steps": 100, "actor_lr": 0.01}, out, quiet=True)

    report = tune_on(0.5, "noisy")
    assert report.winning_spec["algorithms"]["model_based"]["trust_radius"] == 0.3
    assert "Model rollouts selected model_based(trust_radius=0.3)" in report.conclusion[0]
    with pytest.raises(offsweep.RunError, match=r"rejected every estimate.*does not identify"):
        tune_on(0, "deterministic")


@pytest.mark.parametrize(
    ("changes", "expected_reason", "expected_hazards"),
    [
        ({}, "", []),
        ({"disagreement": [0.1, 0.7], "action_deviation": [0, 0]}, rules.UNIDENTIFIED, []),
        ({"calibration_error": -30}, rules.UNCALIBRATED, []),
        ({"action_deviation": [0.9, 0]}, rules.FAR_FROM_DATASET, [rules.FAR_FROM_DATASET]),
        ({"action_deviation": [0.7, 0]}, rules.FAR_FROM_DATASET, []),
        ({"outside_fraction": 0.3}, rules.LEAVES_DATASET, []),
        ({"model_rollout": -130}, "", [rules.COLLAPSES]),
    ],
)
def test_each_rule_applies_alone(changes, expected_reason, expected_hazards):
    facts = {"disagreement": [0.1, 0.2], "action_deviation": [0.3, 0.1], "outside_fraction": 0.1}
    facts |= {"logged_return": -100, "return_scale": 100, "calibration_error": 5}
    facts |= {"model_rollout": -90} | changes
    assert rules.get_rollout_rejection_reason(facts) == expected_reason
    assert rules.list_hazards(facts) == expected_hazards


def test_an_estimate_is_rejected_until_the_identifiability_stage_has_finished():
    facts = {"model_rollout": -90, "logged_return": -100, "return_scale": 100}
    assert rules.get_rollout_rejection_reason(facts) == "the identifiability stage has no result"
    assert rules.list_hazards(facts) == []


def test_only_an_accepted_estimate_whose_interval_beats_the_dataset_is_recommended():
    estimates = pd.DataFrame(
        [
            ("unsafe", 900, np.nan, rules.FAR_FROM_DATASET, rules.FAR_FROM_DATASET),
            ("rejected", 800, np.nan, rules.LEAVES_DATASET, ""),
            ("uncertain", 700, 90, "", ""),
            ("wide", 600, 110, "", ""),
            ("narrow", 150, 140, "", ""),
        ],
        columns=["run", "raw", "low", "doubt", "hazards"],
    ).reindex(columns=COLUMNS)
    estimates = estimates.assign(dataset="log", estimator="model_rollout", logged_value=100)
    assert rank_policies(estimates)[["run", "status"]].to_numpy().tolist() == [
        ["narrow", "try first"],
        ["wide", "better"],
        ["uncertain", "not shown to be better"],
        ["rejected", "cannot tell"],
        ["unsafe", "unsafe"],
    ]
    assert format_recommendation("log", rank_policies(estimates[:3])) == (
        "log: keep your controller, since no policy is shown to be better. "
        "1 of 3 policies are unsafe."
    )
