"""A search's verdicts name the right datasets, and its best.yaml reproduces its runs.

best.yaml is the spec of the selected settings. It must give the confirmation runs' stage keys.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

import offsweep
from offsweep.planning.planner import make_plan
from offsweep.reporting.inputs.spec_paths import rewrite_paths
from offsweep.spec import loader
from offsweep.storage.store import Store
from offsweep.tuning.search_space import parse_search_space
from tests.support import disable_ray, record_pendulum_table, save_spec, tiny

ENVIRONMENT_SOURCE = """
from gymnasium.envs.classic_control import PendulumEnv

class CustomPendulum(PendulumEnv):
    def __init__(self, model):
        super().__init__(g=float(open(model).read()))
"""
ALGORITHM_SOURCE = """
from offsweep.algorithms.registry import BC

class CustomBC(BC):
    pass
"""
REFERENCE = {"random": -1500, "expert": 0}


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    # Rendering figures is slow, and no test here reads them.
    monkeypatch.setattr("offsweep.reporting.builder.render_report_figures", lambda *args: [])
    for episode_count, name in enumerate("ab", 1):
        record_pendulum_table(episode_count).to_csv(f"{name}.csv")
    Path("custom_env.py").write_text(ENVIRONMENT_SOURCE)
    Path("custom_bc.py").write_text(ALGORITHM_SOURCE)
    Path("gravity.txt").write_text("9.5")


def run_search(algorithms, datasets=None, store="store", per_dataset=False, **overrides):
    env = {"id": "Pendulum-v1", "max_episode_steps": 200}
    # `{env}` expands to each name in `environments`, which gives the datasets `a` and `b`.
    dataset_template = {"path": "{env}.csv", "env": env, "reference": REFERENCE}
    spec = tiny(
        environments=["a", "b"],
        datasets=datasets or [dataset_template],
        algorithms=algorithms,
        steps=2,
        snapshots=0,
        evaluation={"episodes": 1, "curve_episodes": 0},
        tune={"per_dataset": per_dataset, "confirmation_seeds": 7 if per_dataset else 3},
    )
    spec["tune"] |= overrides.pop("tune", {})
    with disable_ray():
        return offsweep.tune(save_spec(spec | overrides, "search.yaml"), store, quiet=True)


def get_confirmed_keys(store="store"):
    """Return the stage keys of the confirmation runs, except for the baseline's."""
    manifest = Store.open(store).read_manifest("search")
    baseline = manifest.search.rivals[0]  # the baseline is the first competitor
    runs = [run for run in manifest.runs if run.role == "confirmation"]
    return {key for run in runs if run.algorithm != baseline for key in run.stages.values()}


def get_planned_keys(spec):
    for name in "custom_env", "custom_bc":  # import them again, as a new process would
        sys.modules.pop(name, None)
    return set(make_plan(spec).nodes)


def move_project(monkeypatch):
    destination = Path.cwd().parent / "elsewhere/deeper/copy"
    shutil.move(Path.cwd(), destination)
    monkeypatch.chdir(destination)


def test_each_verdict_names_its_dataset_and_the_settings_selected_for_it():
    entries = {"bc": {"actor_lr": [0.1, 0.2], "datasets": ["b", "a"]}}
    report = run_search(entries, per_dataset=True)
    confirmation_runs = report.runs.query("algorithm == 'bc(tuned)'")
    for dataset, runs in confirmation_runs.groupby("dataset"):
        [line] = [line for line in report.conclusion if f", on {dataset}." in line]
        assert f"Selected bc(actor_lr={runs['actor_lr'].iloc[0]})" in line
        iqm = runs["score"].sort_values().iloc[1:-1].mean()  # the middle 5 of 7 seeds
        assert f"its IQM is {iqm:.1f}," in line
    assert get_planned_keys("store/reports/search/best.yaml") == get_confirmed_keys()


@pytest.mark.parametrize("order", [["a", "b"], ["b", "a"]])
def test_the_baseline_does_not_depend_on_the_order_of_datasets(order):
    entry = {"alpha": [1, 2], "datasets": order, "per_dataset": {"a": {"beta": 0}}}
    spec = {"datasets": ["a.csv", "b.csv"], "algorithms": {"phased_gp": entry}}
    assert parse_search_space(loader.read_spec(spec, {})).baseline_settings == {"beta": 0}


@pytest.mark.parametrize(
    ("entry_settings", "top_level_settings", "per_dataset"),
    [
        ({"hidden": [[4], [6]]}, {"hidden": [8, 8]}, False),
        ({"hidden": [[4], [6]]}, {"hidden": [8, 8]}, True),
        ({"actor_lr": [0.1, 0.2]}, {"actor_lr": [0.01]}, False),
        ({}, {"alpha": [1, 2]}, False),
    ],
)
def test_other_entries_keep_the_top_level_value_of_a_searched_setting(
    entry_settings, top_level_settings, per_dataset
):
    tune_section = {"baseline": {"hidden": [2]}}
    run_search(
        {"td3_bc": entry_settings, "bc": {}},
        per_dataset=per_dataset,
        tune=tune_section,
        **top_level_settings,
    )
    assert get_planned_keys("store/reports/search/best.yaml") == get_confirmed_keys()


def test_best_yaml_plans_the_same_stages_after_the_project_has_moved(monkeypatch):
    env = {
        "id": "custom_env.py:CustomPendulum",
        "kwargs": {"model": "gravity.txt"},
        "max_episode_steps": 200,
    }
    env_by_module_name = env | {"id": "custom_env:CustomPendulum"}
    datasets = [
        {"path": "a.csv", "env": env, "reference": REFERENCE},
        {"path": str(Path("b.csv").absolute()), "env": env_by_module_name, "reference": REFERENCE},
    ]
    entries = {
        "custom_bc.py:CustomBC": {"actor_lr": [0.1, 0.2]},
        "other": {"use": "custom_bc:CustomBC", "steps": 3},
    }
    report = run_search(entries, datasets)
    expected = get_confirmed_keys()
    assert get_planned_keys(report.winning_spec) == expected
    assert str(Path.cwd()) not in Path(report.output_directory, "best.yaml").read_text()

    move_project(monkeypatch)
    assert get_planned_keys("store/reports/search/best.yaml") == expected
    Path("paper/results").mkdir(parents=True)
    Path("link").symlink_to("paper/results")
    offsweep.report("store", "link", reps=100)
    assert get_planned_keys("link/best.yaml") == expected


def test_best_yaml_finds_the_project_after_only_the_store_has_moved():
    run_search({"bc": {"actor_lr": [0.1, 0.2]}})
    shutil.move("store", "../archive/store")
    offsweep.report("../archive/store", "out", reps=100)
    assert get_planned_keys("out/best.yaml") == get_confirmed_keys("../archive/store")


def test_a_dataset_id_with_a_template_is_not_treated_as_a_path():
    spec = {"environments": ["ant"], "datasets": ["{env}-medium-v2", "a.csv"], "algorithms": {}}
    assert rewrite_paths(spec, "../{}".format)["datasets"] == ["ant-medium-v2", "../a.csv"]


def test_a_search_stored_by_version_0_3_1_gets_a_correct_best_yaml(monkeypatch):
    entries = {"td3_bc": {"hidden": [[4], [6]]}, "bc": {}}
    run_search(entries, hidden=[8, 8], tune={"baseline": {"hidden": [2]}})
    # Rewrite the latest manifest as version 0.3.1 stored it.
    manifest_path = max(Path("store/sweeps/search").iterdir())
    content = json.loads(manifest_path.read_text())
    del content["search"]["spec_directories"], content["search"]["winning_spec"]["hidden"]
    for dataset in content["search"]["winning_spec"]["datasets"]:
        dataset["path"] = str(Path(dataset["path"]).absolute())
    manifest_path.write_text(json.dumps(content))

    offsweep.report("store", reps=100)
    move_project(monkeypatch)
    assert get_planned_keys("store/reports/search/best.yaml") == get_confirmed_keys()
