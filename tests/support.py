"""Shared test helpers: small specs and datasets, and ways to run stages without Ray."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path
from unittest import mock

import pytest

import offsweep
from examples.pendulum.record import record_episodes
from offsweep.core.import_paths import use_import_directories
from offsweep.core.progress import run_to_completion
from offsweep.execution.driver_process import LOG_FILENAME
from offsweep.execution.messages import ExecutionRequest
from offsweep.planning.fingerprint import SourceFingerprinter
from offsweep.planning.planner import Plan, make_plan
from offsweep.planning.stage_node import StageNode
from offsweep.runners import attempt
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.store import Store

REPOSITORY_ROOT = Path(__file__).parent.parent
OFFSWEEP_COMMAND = [sys.executable, "-m", "offsweep"]

# All tests that compile use these sizes, so that they share the compiler's cache.
SMALL_TRAINING_SETTINGS = {"hidden": [32, 32], "batch_size": 32}


def tiny(**overrides):
    """Return a spec that runs in a second or two, with `overrides` replacing top-level keys."""
    return {
        "datasets": [{"ref": "det:hopper-medium", "transitions": 600}],
        "seeds": 1,
        "steps": 20,
        "snapshots": 2,
        "compile": False,
        "evaluation": {"episodes": 2, "curve_episodes": 1},
        "algorithms": {"bc": {}},
        **SMALL_TRAINING_SETTINGS,
    } | overrides


def get_means(metric_sums):
    """Return each metric's mean, from the result of `Trainer.run_steps`."""
    return {name: metric.mean for name, metric in metric_sums.items()}


def save_spec(spec, filename="spec.yaml"):
    """Write `spec` to `filename`, and return `filename`."""
    Path(filename).write_text(json.dumps(spec))
    return filename


def require_shared_file(relative_path) -> Path:
    """Return the path of a third-party file in ../shared/data, or skip the test if it is absent."""
    path = REPOSITORY_ROOT.parent / "shared" / "data" / relative_path
    if not path.exists():
        pytest.skip(f"the third-party file {relative_path} is not in ../shared/data")
    return path


def run_in_process(
    spec, out="store", name=None, stop_before: Callable[[StageNode], bool] = lambda node: False
) -> tuple[Store, Plan]:
    """Compute the missing stages of `spec` in this process, and return the store and the plan.

    Stages run in plan order, up to but excluding the first for which `stop_before` is true.
    """
    store = Store.open(out)
    plan = make_plan(spec, name=name, store=store)
    store.create_if_missing()
    store.append_manifest(plan.manifest)
    nodes = takewhile(lambda node: not stop_before(node), plan.nodes.values())
    with use_import_directories(plan.import_directories):
        compute_in_process(store, nodes)
    return store, plan


def compute_in_process(store: Store, nodes: Iterable[StageNode]) -> None:
    """Compute the uncommitted stages among `nodes`, in order, in this process."""
    attempt._FINGERPRINTER = SourceFingerprinter()  # a new worker starts with no cached source
    with tempfile.TemporaryDirectory() as temporary_directory:
        for node in nodes:
            if node.key not in store.get_committed_attempts():
                run_to_completion(create_attempt(store, [node], temporary_directory))


def disable_ray():
    """Return a patch that makes the executor compute stages in this process, without Ray."""

    def execute_request(request: ExecutionRequest, temporary_directory, on_message):
        Path(temporary_directory, LOG_FILENAME).touch()  # the heartbeat uploads it
        compute_in_process(Store.open(request.preflight_check.store_uri), request.nodes)

    return mock.patch("offsweep.execution.executor.run_driver", execute_request)


def create_attempt(store: Store, nodes, temporary_directory, checkpoint_seconds=60, device="cpu"):
    """Return the generator of an attempt at `nodes`. Nothing runs until it is iterated."""
    assignment = attempt.StageAssignment(
        nodes, store.get_committed_attempts(), checkpoint_seconds, device
    )
    return attempt.run_attempt(assignment, store, Path(temporary_directory))


def _open_store(store_or_uri) -> Store:
    return store_or_uri if isinstance(store_or_uri, Store) else Store.open(store_or_uri)


def read_commit_records(store_or_uri) -> dict[str, CommitRecord]:
    """Return the commit record of every committed stage, by key."""
    store = _open_store(store_or_uri)
    return {
        key: store.read_commit_record(key, attempt_id)
        for key, attempt_id in store.get_committed_attempts().items()
    }


def read_committed_files(store_or_uri) -> dict[str, dict[str, bytes]]:
    """Return the files of every committed stage, as key → filename → content."""
    store = _open_store(store_or_uri)
    return {
        key: {filename: store.read(commit_record, filename) for filename in commit_record.files}
        for key, commit_record in read_commit_records(store).items()
    }


def run_cli(*args, **subprocess_options):
    """Run `offsweep` with `args` in a subprocess, and return the `CompletedProcess`."""
    command = [*OFFSWEEP_COMMAND, *map(str, args)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=600, **subprocess_options
    )


def record_pendulum_table(*args, **kwargs):
    """Return recorded Pendulum episodes, as a DataFrame that needs no `columns` mapping."""
    column_names = ["episode", "time", "obs_0", "obs_1", "obs_2", "action", "reward"]
    return record_episodes(*args, **kwargs).set_axis(column_names, axis=1)


def run_analyses(spec, out="store"):
    """Run a sweep, `diagnose` and `ope` in this process, with every optional stage planned.

    Return stage key → commit record, as parsed JSON.
    """
    run_in_process(spec, out)
    with (
        disable_ray(),
        mock.patch("offsweep.data.quality.action_noise.BC_UPDATE_COUNT", 20),
        mock.patch("offsweep.diagnosis.simulator_probe.PROBE_STATE_COUNT", 10),
        mock.patch("offsweep.policy_evaluation.runners.SIMULATION_STEP_BUDGET", 1),
        mock.patch("offsweep.policy_evaluation.planner.passes_in_sample_test", return_value=True),
    ):
        offsweep.diagnose(out, quiet=True)
        offsweep.ope(out, settings={"steps": 20, "hidden": [32], "batch_size": 32}, quiet=True)
    commit_records = [json.loads(path.read_text()) for path in Path(out, "done").iterdir()]
    return {commit_record["key"]: commit_record for commit_record in commit_records}
