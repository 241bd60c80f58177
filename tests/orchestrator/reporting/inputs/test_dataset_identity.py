"""Datasets that share a name are pooled only if data, environment and reference returns agree."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import offsweep
from benchmarks.synthetic import create_synthetic_store
from offsweep import InputError
from offsweep.reporting.inputs.environments import describe_environment
from offsweep.reporting.inputs.sources import combine_sweeps, load_runs, open_sweeps
from tests.support import REPOSITORY_ROOT, disable_ray, record_pendulum_table, run_in_process, tiny

ENVIRONMENT_SOURCE = """
from gymnasium.envs.classic_control import PendulumEnv

class CustomPendulum(PendulumEnv):
    def __init__(self, model=None):
        super().__init__(g=10.0)
"""


def create_spec(env, **overrides):
    dataset = {"name": "pendulum", "data": record_pendulum_table(1), "env": env}
    return tiny(datasets=[dataset | {"reference": {"random": -1200, "expert": -150}}], **overrides)


def create_env_config(**kwargs):
    return {"id": "Pendulum-v1", "kwargs": kwargs}


def load_combined_runs(stores, tables=()):
    sweeps, variants = combine_sweeps(open_sweeps(stores, sweep_name=None, all_sweeps=True))
    return load_runs(sweeps, tables, expert_score=None, decimal=None, variants=variants)


def get_scores(run_tables):
    return {(run.algorithm, run.dataset): run.score for run in run_tables.runs.itertuples()}


def create_table(dataset, **columns):
    return pd.DataFrame({"algorithm": ["external"], "dataset": dataset, "seed": 0, **columns})


def test_runs_in_environments_with_different_gravity_are_not_compared():
    for name, gravity, score in ("earth", 10.0, 20), ("moon", 1.6, 80):
        spec = create_spec(create_env_config(g=gravity), algorithms={name: {"use": "bc"}})
        create_synthetic_store("store", spec, lambda run, score=score: score, name)
    report = offsweep.report("store", "out", all_sweeps=True, reps=100)
    assert get_scores(report) == pytest.approx(
        {("earth", "pendulum [g=10]"): 20, ("moon", "pendulum [g=1.6]"): 80}
    )
    assert report.pairs.empty


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("Pendulum-v1", create_env_config(g=2), {"pendulum [g=default]", "pendulum [g=2]"}),
        (create_env_config(g=2), create_env_config(g=2.0), {"pendulum"}),
        ("Pendulum-v1", {"id": "Pendulum-v1", "max_episode_steps": 200}, {"pendulum"}),
        (
            "Pendulum-v1",
            {"id": "Pendulum-v1", "max_episode_steps": 900},
            {"pendulum [max_episode_steps=default]", "pendulum [max_episode_steps=900]"},
        ),
    ],
)
def test_combined_stores_label_the_difference_between_environments(first, second, expected):
    create_synthetic_store("first", create_spec(first), lambda run: 10)
    create_synthetic_store("second", create_spec(second), lambda run: 10)
    assert set(load_combined_runs(["first", "second"]).runs["dataset"]) == expected


def test_an_environments_code_and_files_are_identified_by_content_not_path():
    def add_sweep(name, code, model_path, model_xml):
        """Add the sweep `name`, and return each sweep's dataset name in the combined report."""
        Path("custom_pendulum.py").write_text(code)
        Path(model_path).write_text(model_xml)
        env = {
            "id": "custom_pendulum.py:CustomPendulum",
            "kwargs": {"model": model_path},
            "max_episode_steps": 200,
        }
        create_synthetic_store(
            "store", create_spec(env, algorithms={name: {"use": "bc"}}), lambda run: 10, name
        )
        runs = load_combined_runs(["store"]).runs
        return dict(zip(runs["algorithm"], runs["dataset"], strict=True))

    add_sweep("base", ENVIRONMENT_SOURCE, "a.xml", "light")
    assert add_sweep("moved", ENVIRONMENT_SOURCE, "b.xml", "light") == {
        "base": "pendulum",
        "moved": "pendulum",
    }
    names = add_sweep("new_model", ENVIRONMENT_SOURCE, "a.xml", "heavy")
    assert "model=file " in names["new_model"]
    assert names["new_model"] != names["base"] == names["moved"]
    names = add_sweep("new_code", ENVIRONMENT_SOURCE.replace("10.0", "1.625"), "a.xml", "light")
    assert "code=" in names["new_code"]
    assert len(set(names.values())) == 3


def test_wrappers_that_differ_in_an_argument_are_different_environments():
    def describe_clipped_environment(max_reward):
        wrappers = [["gymnasium.wrappers:ClipReward", {"max_reward": max_reward}]]
        fields = {"id": "Pendulum-v1", "kwargs": {}, "max_episode_steps": None}
        return describe_environment(fields | {"wrappers": wrappers, "physics": "current"}, files={})

    assert describe_clipped_environment(1)["wrappers"].startswith("ClipReward ")
    assert describe_clipped_environment(1) != describe_clipped_environment(2)


def test_a_sweep_without_evaluations_is_pooled_only_in_the_same_environment():
    create_synthetic_store(
        "store", create_spec(create_env_config(g=10)), lambda run: 10, "finished"
    )
    for name, gravity in ("same", 10), ("other", 1):
        spec = create_spec(
            create_env_config(g=gravity), algorithms={name: {"use": "iql"}}, evaluation=None
        )
        run_in_process(spec, name=name, stop_before=lambda node: True)
    assert set(get_scores(load_combined_runs(["store"]))) == {
        ("bc", "pendulum"),
        ("same", "pendulum"),
        ("other", "pendulum [not evaluated in other]"),
    }


def test_a_dataset_in_a_format_version_1_store_is_labelled_with_its_physics():
    shutil.copytree(REPOSITORY_ROOT / "tests/formats/store-1", "old")
    dataset = {"ref": "det:hopper-medium", "transitions": 50, "physics": "d4rl"}
    create_synthetic_store("new", tiny(datasets=[dataset]), lambda run: 10)
    old_name, new_name = load_combined_runs(["old", "new"]).runs["dataset"]
    assert old_name.endswith("physics=current]")
    assert new_name.endswith("physics=d4rl]")


def test_a_score_table_with_an_ambiguous_dataset_name_is_rejected():
    for gravity in 10, 2:
        create_synthetic_store(
            "store", create_spec(create_env_config(g=gravity)), lambda run: 10, f"g{gravity}"
        )
    with pytest.raises(
        InputError, match=r"pendulum could be pendulum \[g=10\] or pendulum \[g=2\]"
    ):
        load_combined_runs(["store"], [create_table("pendulum", score=50)])
    table = create_table("pendulum [g=2]", **{"return": -150})
    assert get_scores(load_combined_runs(["store"], [table]))["external", "pendulum [g=2]"] == 100


@pytest.mark.parametrize(
    ("overrides", "columns", "expected_name", "expected_score"),
    [
        # An `expected_name` of `d4rl:NAME` means that the table's rows are pooled with the sweep's
        # dataset, and `NAME [difference]` that they are not. 3234.3 is D4RL's expert return.
        ({}, {"score": 50}, "d4rl:hopper-medium-v2", 50),
        ({"physics": "current"}, {"score": 50}, "hopper-medium-v2 [physics=d4rl]", 50),
        (
            {"env": {"id": "Hopper-v4", "kwargs": {"healthy_reward": 0}}, "physics": "d4rl"},
            {"return": 3234.3},
            "hopper-medium-v2 [healthy_reward=default]",
            100,
        ),
        (
            {"reference": {"random": 0, "expert": 1000}},
            {"score": 50},
            "hopper-medium-v2 [reference=-20.272305 to 3234.3]",
            50,
        ),
        (
            {"reference": {"random": 0, "expert": 1000}},
            {"score": 100, "return": 3234.3},
            "d4rl:hopper-medium-v2",
            323.43,  # the return is normalised by the sweep's references: 100 × 3234.3 / 1000
        ),
    ],
)
def test_a_d4rl_id_in_a_table_matches_a_sweep_only_in_d4rls_environment_and_scale(
    overrides, columns, expected_name, expected_score
):
    Path("d4rl").mkdir()
    rng = np.random.default_rng(0)
    with h5py.File("d4rl/hopper_medium-v2.hdf5", "w") as file:
        file["observations"], file["actions"] = rng.random((20, 11)), rng.random((20, 3))
        file["rewards"], file["terminals"] = np.ones(20), np.arange(20) % 10 == 9
    dataset = {"ref": "d4rl:hopper-medium-v2"} | overrides
    spec = tiny(datasets=[{"reference": {"random": -20.272305, "expert": 3234.3}} | dataset])
    create_synthetic_store("store", spec, lambda run: 10)
    run_tables = load_combined_runs(["store"], [create_table("hopper-medium-v2", **columns)])
    assert get_scores(run_tables)["external", expected_name] == pytest.approx(expected_score)
    is_pooled = expected_name == "d4rl:hopper-medium-v2"
    assert len(run_tables.notes) == (0 if is_pooled else 1)


def test_ope_ground_truth_from_an_earlier_environment_is_excluded(monkeypatch):
    monkeypatch.setattr("offsweep.data.quality.action_noise.BC_UPDATE_COUNT", 10)
    run_in_process(create_spec(create_env_config(g=10), snapshots=0))
    with disable_ray():
        settings = {"steps": 5, "hidden": [4], "gamma": 0.5}
        report = offsweep.ope("store", settings=settings, quiet=True)
    assert report.estimates["truth"].notna().any()
    run_in_process(create_spec(create_env_config(g=1.6), snapshots=0))
    report = offsweep.report("store", reps=100)
    # The true return beside a model rollout is the sweep's own, from the current environment.
    assert report.estimates["truth"].dropna().tolist() == report.runs["return"].tolist()
    assert "it ran in another environment" in json.dumps(report.ope_lines)
