"""An edit to a user's source, or to a data file that it reads, recomputes its stages."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest

import offsweep
from offsweep.core.import_paths import use_import_directories
from offsweep.execution.cluster import working_directory
from offsweep.planning.planner import make_plan
from offsweep.runners.file_tracking import get_tracker
from offsweep.storage.store import Store
from tests.support import compute_in_process, run_cli, save_spec, tiny

# `{definitions}` is module-level code, and `{weight}` an expression that each update evaluates.
ALGORITHM_TEMPLATE = """
import glob, importlib, os, sqlite3
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from offsweep.algorithms.learner import Learner
from offsweep.algorithms.networks import act
from offsweep.algorithms.optim import descend, trainable
from offsweep.algorithms.stages import Algorithm

HERE = Path(__file__).parent
{definitions}

class Custom(Algorithm):
    weight_file: str = ""

    def stages(self):
        return self.stage("custom", "custom:start", uses=["weight_file"], metrics=["loss"])

def start(task):
    return Learner(trainable("actor", task.new_actor()), task.data, [(1, update)])

def update(state, batch, noise, hyper):
    weight = float({weight})

    def compute_loss(actor):
        loss = (act(actor, batch["obs"]) - weight * batch["action"]).square().mean()
        return loss, dict(loss=loss)

    return descend(state, "actor", compute_loss, 0.01)
"""
ENVIRONMENT_SOURCE = """
import random
from pathlib import Path

import gymnasium as gym
import numpy as np

class Plant(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.price = float(Path(__file__).with_name(f"price_{len('x')}.txt").read_text())
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), self.price, False, False, {}
"""
PLANT_ENV = {"id": "plant.py:Plant", "max_episode_steps": 3}
# The filename is not a string literal, so the planner cannot find it; a worker observes the read.
READ_BY_COMPUTED_NAME = "(HERE / ('weight' + '.txt')).read_text()"
SPEC_PATH = "project/spec.yaml"


def write_file(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["weight"] = float(content)
    else:
        path.write_text(f"WEIGHT = {content}" if path.suffix == ".py" else content)


def write_project(weight="1", definitions="", env=None, **settings):
    write_file("project/price_1.txt", "1")
    Path("project/plant.py").write_text(ENVIRONMENT_SOURCE)
    Path("project/custom.py").write_text(
        ALGORITHM_TEMPLATE.format(weight=weight, definitions=definitions)
    )
    ramp = np.linspace(-1, 1, 50)
    np.savez("project/log.npz", obs=ramp, action=ramp / 2, reward=ramp)
    datasets = [{"path": "log.npz", "env": env, "action_bounds": [-1, 1]}]
    algorithms = {"custom": {"use": "custom.py:Custom", **settings}}
    save_spec(tiny(steps=2, snapshots=0, datasets=datasets, algorithms=algorithms), SPEC_PATH)


def plan_sweep(spec=SPEC_PATH, **overrides):
    store = Store.open("store")
    store.create_if_missing()
    return store, make_plan(spec, overrides, store=store)


def compute_as_new_worker(store, plan):
    """Compute `plan` in this process, after forgetting the user's modules and the files read."""
    for name in ("custom", "plant", "plugin"):
        sys.modules.pop(name, None)
    get_tracker()._reads.clear()
    store.append_manifest(plan.manifest)
    with use_import_directories(plan.import_directories):
        compute_in_process(store, plan.nodes.values())


def list_missing_stages(spec=SPEC_PATH):
    return [stage.node.name for stage in offsweep.dry_run(spec, "store").missing]


@pytest.fixture(autouse=True)
def disable_bytecode_cache(monkeypatch):
    """Python reuses bytecode if a file is rewritten within a second at the same size."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize(
    ("definitions", "weight"),
    [
        ("R = {}\ndef add(f): R['w'] = f\n@add\ndef get(): return 0.5", "R['w']()"),
        ("class Base: pass\nclass Child(Base): weight = 0.5", "Base.__subclasses__()[0].weight"),
        ("R = {}\nunused = R.setdefault('w', 0.5)", "R['w']"),
    ],
    ids=["decorator", "subclass", "registry"],
)
def test_an_edit_to_an_indirectly_reached_definition_recomputes_the_stage(definitions, weight):
    write_project(weight, definitions)
    compute_as_new_worker(*plan_sweep())
    assert list_missing_stages() == []
    write_project(weight, definitions.replace("0.5", "-0.5"))
    assert list_missing_stages() == ["custom"]


@pytest.mark.parametrize(
    ("filename", "definitions", "weight"),
    [
        ("project/weight.txt", "", "Path(__file__).with_name('weight.txt').read_text()"),
        ("project/weight.txt", "", READ_BY_COMPUTED_NAME),
        ("project/weight.txt", f"WEIGHT = {READ_BY_COMPUTED_NAME}", "WEIGHT"),
        ("project/weight.txt", f"@cache\ndef load(): return {READ_BY_COMPUTED_NAME}", "load()"),
        ("project/tables/7.csv", "", "np.loadtxt(HERE / 'tables' / f'{3 + 4}.csv')"),
        ("project/tables/7.csv", "", "np.loadtxt(glob.glob(str(HERE / 'tables/*'))[0])"),
        ("elsewhere/weight.txt", "", "open(os.environ['WEIGHT_FILE']).read()"),
        ("cwd.txt", "", "open('cwd' + '.txt').read()"),
        ("project/plugin.py", "", "importlib.import_module('plug' + 'in').WEIGHT"),
        ("project/a/w.h5", "A = HERE / 'a'", "h5py.File(A / 'w.h5')['weight'][()]"),
        ("project/w7.h5", "", "h5py.File(HERE / f'w{3 + 4}.h5')['weight'][()]"),
        ("setting.h5", "", "h5py.File(hyper['weight_file'])['weight'][()]"),
    ],
)
def test_an_edit_to_a_data_file_recomputes_the_stage(filename, definitions, weight, monkeypatch):
    monkeypatch.setenv("WEIGHT_FILE", str(Path("elsewhere/weight.txt").absolute()))
    write_file(filename, "1")
    write_project(weight, definitions, weight_file="setting.h5")
    compute_as_new_worker(*plan_sweep())
    write_file("project/notes.txt", "an unrelated file")
    assert list_missing_stages() == []
    write_file(filename, "-1")
    assert list_missing_stages() == ["custom"]
    compute_as_new_worker(*plan_sweep())
    assert list_missing_stages() == []
    write_file(filename, "2")
    assert list_missing_stages() == ["custom"]
    write_file(filename, "1")  # the first content, whose result is still stored
    assert list_missing_stages() == []


def test_a_new_file_in_a_listed_directory_recomputes_the_stage():
    write_file("project/tables/a.csv", "1")
    write_project("len(os.listdir(HERE / 'tables'))")
    compute_as_new_worker(*plan_sweep())
    assert list_missing_stages() == []
    write_file("project/tables/b.csv", "1")
    assert list_missing_stages() == ["custom"]


def test_a_file_that_the_code_only_writes_recomputes_nothing():
    write_project("open(TRACE, 'a').write('x')", "TRACE = HERE / 'trace.txt'")
    compute_as_new_worker(*plan_sweep(seeds=2))
    # For each of 2 seeds, 6 steps in `check_learner` and 2 of training.
    assert Path("project/trace.txt").read_text() == "x" * 2 * (6 + 2)
    assert list_missing_stages() == []


def test_an_edit_to_an_environments_file_changes_the_return_and_retrains_nothing():
    write_project(env=PLANT_ENV)
    compute_as_new_worker(*plan_sweep(seeds=2))
    write_file("project/price_1.txt", "5")
    assert list_missing_stages() == ["evaluation"]
    compute_as_new_worker(*plan_sweep())
    assert offsweep.report("store").runs["return"].tolist() == [3 * 5]  # steps times price


def test_an_edit_to_a_file_that_a_mujoco_model_includes_recomputes_the_evaluation():
    Path("models").mkdir()
    body = Path(gymnasium.__file__).with_name("envs") / "mujoco/assets/inverted_pendulum.xml"
    shutil.copy(body, "models/body.xml")
    write_file("models/main.xml", '<mujoco><include file="body.xml"/></mujoco>')
    ramp = np.linspace(-1, 1, 50)
    data = {"obs": np.stack([ramp] * 4, 1), "action": ramp, "reward": ramp}
    env = {"id": "InvertedPendulum-v5", "kwargs": {"xml_file": "./models/main.xml"}}
    spec = tiny(datasets=[{"data": data, "env": env}])
    compute_as_new_worker(*plan_sweep(spec))
    assert list_missing_stages(spec) == []
    write_file("models/body.xml", body.read_text().replace("-9.81", "-1.62"))
    assert list_missing_stages(spec) == ["evaluation"]


@pytest.mark.parametrize(
    ("filename", "definitions", "weight"),
    [
        ("weight.txt", "", READ_BY_COMPUTED_NAME),
        ("weight.txt", f"try: W = {READ_BY_COMPUTED_NAME}\nexcept Exception: W = 0", "W"),
        ("weight.h5", "", "h5py.File(HERE / 'weight.h5')['weight'][()]"),
    ],
    ids=["read by Python", "user code catches the error", "read by native code"],
)
def test_a_file_that_is_edited_after_planning_fails_the_stage(filename, definitions, weight):
    write_file(f"project/{filename}", "1")
    write_project(weight, definitions)
    compute_as_new_worker(*plan_sweep())
    store, plan = plan_sweep(seeds=2)
    committed_attempts = store.get_committed_attempts()
    write_file(f"project/{filename}", "-1")
    with pytest.raises(RuntimeError, match=f"{filename} was edited after the sweep was planned"):
        compute_as_new_worker(store, plan)
    assert store.get_committed_attempts() == committed_attempts


def test_a_moved_project_keeps_its_results_and_still_detects_edits():
    write_file("project/weight.txt", "1")
    write_project(READ_BY_COMPUTED_NAME)
    compute_as_new_worker(*plan_sweep())
    Path("project").rename("moved")
    assert list_missing_stages("moved/spec.yaml") == []
    write_file("moved/weight.txt", "-1")
    assert list_missing_stages("moved/spec.yaml") == ["custom"]


def test_a_corrupt_record_of_a_read_recomputes_the_stage():
    write_file("project/weight.txt", "1")
    write_project(READ_BY_COMPUTED_NAME)
    compute_as_new_worker(*plan_sweep())
    [record] = Path("store/inputs").rglob("*.json")
    record.write_text("{")
    assert list_missing_stages() == ["custom"]


def test_a_jobs_working_directory_includes_data_files_but_not_hidden_files(tmp_path):
    for name in ["weight.txt", "assets/model.xml", ".env", "notes.txt"]:
        write_file(f"project/{name}", "1")
    write_project(READ_BY_COMPUTED_NAME, "NAMES = ['assets/model.xml', '.env']")
    compute_as_new_worker(*plan_sweep())
    _, plan = plan_sweep()
    directory = tmp_path / "working_directory"
    with use_import_directories(plan.import_directories):
        working_directory.build_working_directory(plan.inputs, directory)
    packed = [str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()]
    assert sorted(packed) == ["assets/model.xml", "custom.py", "weight.txt"]


def test_a_release_that_only_refactors_keeps_a_users_keys():
    write_project(env=PLANT_ENV)
    compute_as_new_worker(*plan_sweep())
    shutil.copytree(Path(offsweep.__file__).parent, "copy/offsweep")
    edited_file = Path("copy/offsweep/algorithms/mlp.py")
    edited_file.write_text(edited_file.read_text().replace("fan_in", "input_width"))
    env_vars = os.environ | {"PYTHONPATH": "copy"}

    def run_dry_run():
        return run_cli("sweep", SPEC_PATH, "--out", "store", "--dry-run", env=env_vars).stdout

    assert "training stage(s): 0 stored" in run_dry_run()
    # A release runs `make seal`, which records the refactored source's fingerprints.
    command = [sys.executable, "-m", "offsweep.planning.seal"]
    subprocess.run(command, env=env_vars, check=True)
    assert run_dry_run().count("1 stored, 0 to compute") == 3  # dataset, training, evaluation


def test_ray_workers_record_the_files_that_they_read():
    write_file("project/weight.txt", "1")
    write_project("WEIGHT", f"WEIGHT = {READ_BY_COMPUTED_NAME}", env=PLANT_ENV)
    offsweep.sweep(SPEC_PATH, "store", cpus=1, quiet=True)
    assert len(list(Path("store/inputs").rglob("*.json"))) == 2  # weight.txt and price_1.txt
    assert list_missing_stages() == []
    write_file("project/price_1.txt", "5")
    assert list_missing_stages() == ["evaluation"]
    write_file("project/weight.txt", "-1")
    assert list_missing_stages() == ["custom", "evaluation"]
