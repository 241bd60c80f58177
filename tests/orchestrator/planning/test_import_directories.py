"""User code is importable wherever it is used, and `sys.path` is restored afterwards."""

import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import offsweep
from offsweep.core.import_paths import ImportDirectories, use_import_directories
from offsweep.execution.cluster.payload import serialize_payload
from offsweep.planning.planner import make_plan
from offsweep.policy import Normalizer, Policy
from tests.support import disable_ray, run_cli, run_in_process, save_spec, tiny

ENVIRONMENT_SOURCE = """
import gymnasium as gym
import numpy as np

class Plant(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self):
        import initial_state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1), {}

    def step(self, action):
        import prices
        return np.zeros(1), prices.PRICE, False, False, {}
"""
ALGORITHM_SOURCE = """
from offsweep.algorithms.registry import BC
import shared_defaults

class Custom(BC):
    pass
"""
ENV = {"id": "envs/plant.py:Plant", "max_episode_steps": 3}
SPEC_PATH = "project/spec.yaml"


@pytest.fixture(autouse=True)
def write_project():
    """The environment, the algorithm and the spec are in three different directories."""
    sources = {
        "envs/plant.py": ENVIRONMENT_SOURCE,
        "envs/initial_state.py": "",
        "envs/prices.py": "PRICE = 2.0",
        "learners/custom.py": ALGORITHM_SOURCE,
        "shared_defaults.py": "",
    }
    for filename, source in sources.items():
        path = Path("project", filename)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    ramp = np.linspace(-1, 1, 50)
    np.savez("project/log.npz", obs=ramp, action=ramp / 2, reward=ramp)
    algorithms = {"custom": {"use": "learners/custom.py:Custom"}}
    save_spec(tiny(datasets=[{"path": "log.npz", "env": ENV}], algorithms=algorithms), SPEC_PATH)


@pytest.fixture(autouse=True)
def assert_sys_path_is_restored():
    original_path = list(sys.path)
    yield
    assert sys.path == original_path


def get_absolute_paths(*directories):
    return tuple(str(Path(directory).absolute()) for directory in directories)


def test_a_plan_carries_the_import_directories():
    assert make_plan(SPEC_PATH).import_directories == ImportDirectories(
        prepended=get_absolute_paths("project/learners", "project/envs"),
        appended=get_absolute_paths("project"),
    )


def test_an_invalid_spec_leaves_sys_path_unchanged():
    with pytest.raises(offsweep.InputError, match="is not a setting"):
        make_plan(SPEC_PATH, {"algorithms.custom.unknown": 1})


def test_restoring_sys_path_keeps_existing_entries_and_those_that_user_code_adds():
    original_path = list(sys.path)
    directories = ImportDirectories(prepended=(sys.path[-1], "/a"), appended=(sys.path[0], "/b"))
    with use_import_directories(directories):
        sys.path.append("/added")
    assert sys.path == [*original_path, "/added"]
    sys.path.remove("/added")


def test_a_sweep_imports_an_environments_sibling_modules_lazily():
    with disable_ray():
        report = offsweep.sweep(SPEC_PATH, "store", quiet=True)
    assert report.runs["return"].tolist() == [3 * 2.0]  # steps times PRICE


def test_ope_finds_the_modules_of_a_sweep_that_ran_in_the_same_process():
    run_in_process(SPEC_PATH)
    with mock.patch("offsweep.api.ope.launch_workflow") as launch:
        offsweep.ope("store")
    plan = launch.call_args.args[1]
    # "truth" is the stage that needs the user's environment.
    assert "truth" in {node.name for node in plan.nodes.values()}
    assert set(plan.import_directories.appended) == set(get_absolute_paths("project/envs", "."))


@pytest.mark.parametrize("function_name", ["load", "info", "check"])
def test_the_data_functions_import_an_environments_sibling_modules(function_name):
    function = getattr(offsweep.data, function_name)
    function({"path": "project/log.npz", "env": ENV | {"id": f"project/{ENV['id']}"}})
    assert "initial_state" in sys.modules  # imported by Plant.__init__


def test_data_info_accepts_a_spec_with_a_user_environment():
    assert "plant:Plant" in run_cli("data", "info", SPEC_PATH).stdout


def test_collect_imports_an_environments_sibling_modules():
    Path("project/envs/registration.py").write_text(
        'import gymnasium\ngymnasium.register("Plant-v0", "plant:Plant", max_episode_steps=3)'
    )
    params = [np.zeros(shape, np.float32) for shape in [(1, 4), 4, (4, 1), 1]]
    action_limit = np.ones(1, np.float32)
    Path("policy.safetensors").write_bytes(
        Policy(params, Normalizer.from_action_bounds(1, -action_limit, action_limit)).to_bytes()
    )
    dataset = offsweep.data.collect(
        env="project/envs/registration.py:Plant-v0",
        policy="policy.safetensors",
        steps=6,
        out="collected.hdf5",
    )
    assert dataset.rewards.tolist() == [2.0] * 6


def test_a_ray_jobs_payload_has_neither_dataset_sources_nor_local_directories():
    with mock.patch("offsweep.api.tune.launch_workflow") as launch:
        overrides = {"algorithms": {"phased": {"alpha": [1, 2]}}}
        offsweep.tune(SPEC_PATH, "store", overrides=overrides)
    workflow, search_plan = launch.call_args.args[:2]
    job_plans = [search_plan.prepare_for_job([]), make_plan(SPEC_PATH).prepare_for_job([])]
    payload = serialize_payload((workflow, job_plans))
    assert b"DatasetEntry" not in payload  # every pickled DatasetSource contains one
    assert str(Path("project/envs").absolute()).encode() not in payload
    _, restored_plans = pickle.loads(payload)
    assert [plan.inputs.dataset_nodes[0].details.source for plan in restored_plans] == [None, None]
