"""A user's project: a dataset, an algorithm and an environment that exist only on one machine."""

import json
import shutil
from pathlib import Path

import pandas as pd

import offsweep
from tests.cluster.hosts import HOME
from tests.s3 import ACCESS_KEY, SECRET_KEY
from tests.support import read_committed_files, record_pendulum_table, run_in_process, tiny

# The phased_gp algorithm, slowed down while ~/slow exists, so that a test controls when a sweep can
# finish. The schedule entry (10, sleep_if_throttled) sleeps once every 10 training steps.
# The last three names are the stages' names: `stage` refers to them as throttled:NAME.
ALGORITHM_SOURCE = f"""
import dataclasses, pathlib, time
from offsweep.algorithms.registry import PhasedGP

class Throttled(PhasedGP):
    def stage(self, name, learner, **options):
        return super().stage(name, f"throttled:{{name}}", **options)

def sleep_if_throttled(state, batch, noise, hyper):
    if pathlib.Path("{HOME}/slow").exists():
        time.sleep(0.3)
    return {{}}, {{}}

def throttle_learner(name):
    def build_learner(task):
        from offsweep.algorithms import phased

        learner = getattr(phased, name)(task)
        return dataclasses.replace(learner, schedule=[*learner.schedule, (10, sleep_if_throttled)])
    return build_learner

clone = throttle_learner("build_bc_learner")
critic = throttle_learner("build_critic_learner")
actor = throttle_learner("build_actor_learner")
"""

ENVIRONMENT_SOURCE = """
import pathlib
from gymnasium.envs.classic_control import PendulumEnv

class CustomGravityPendulum(PendulumEnv):
    def __init__(self, gravity_file):
        super().__init__(g=float(pathlib.Path(gravity_file).read_text()))
"""


def write_project(directory, **spec_overrides):
    """Write the project's files into `directory`, and return the spec's filename."""
    (directory / "throttled.py").write_text(ALGORITHM_SOURCE)
    (directory / "lab").mkdir(exist_ok=True)
    (directory / "lab" / "__init__.py").touch()
    (directory / "lab" / "worlds.py").write_text(ENVIRONMENT_SOURCE)
    (directory / "gravity.txt").write_text("3.7")
    record_pendulum_table(3).to_csv(directory / "log.csv", index=False)
    env = {
        "id": "lab.worlds:CustomGravityPendulum",
        "kwargs": {"gravity_file": "gravity.txt"},
        "max_episode_steps": 50,
    }
    spec = tiny(
        datasets=[{"path": "log.csv", "env": env}],
        steps=400,
        checkpoint_seconds=0,
        algorithms={"throttled": {"use": "throttled.py:Throttled", "alpha": [0.25, 2.5]}, "bc": {}},
    )
    (directory / "spec.yaml").write_text(json.dumps(spec | spec_overrides))
    return "spec.yaml"


def enable_throttling(nodes):
    for node in nodes:
        # Not a file: offsweep treats any file that an algorithm's source names as a stage input.
        (node.home / "slow").mkdir(exist_ok=True)


def disable_throttling(nodes):
    for node in nodes:
        (node.home / "slow").rmdir()


def list_trial_pids(node):
    command_lines = node.list_processes()
    return [pid for pid, line in command_lines.items() if line.startswith("ray::StageTrainable")]


def download_store(host, store_uri):
    """Copy a store into the home directory of `host`, and return the copy's local path."""
    destination = host.home / "copy"
    shutil.rmtree(destination, ignore_errors=True)
    host.run_command("python", Path(__file__).with_name("copy_store.py"), store_uri, "copy")
    return destination


def assert_matches_local_run(store, project_directory, test_directory):
    """Compare `store` with a fault-free run in `test_directory`, which is the current directory."""
    for name in ("spec.yaml", "throttled.py", "gravity.txt", "log.csv"):
        shutil.copy(project_directory / name, test_directory)
    shutil.copytree(project_directory / "lab", test_directory / "lab")
    reference_store, _ = run_in_process("spec.yaml", "reference")
    assert read_committed_files(store) == read_committed_files(reference_store)
    runs = pd.read_parquet(store / "reports/spec/runs.parquet")
    assert set(runs["status"]) == {"done"}
    offsweep.report("reference")
    pd.testing.assert_frame_equal(runs, pd.read_parquet("reference/reports/spec/runs.parquet"))


def assert_contains_no_secrets(store, token):
    files = [file for file in store.rglob("*") if file.is_file()]
    assert {"logs", "sweeps", "reports"} <= {file.relative_to(store).parts[0] for file in files}
    secrets = (token, ACCESS_KEY, SECRET_KEY)
    for file in files:
        assert not any(secret.encode() in file.read_bytes() for secret in secrets)
