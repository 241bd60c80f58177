"""Stores with synthetic returns, to time and test reports on sweeps that would take days to run."""

from collections.abc import Callable, Mapping
from typing import Any

from offsweep.core import hardware
from offsweep.planning.planner import make_plan
from offsweep.storage import parquet_logs
from offsweep.storage.artifact_names import EPISODES_FILENAME
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.manifest import Run
from offsweep.storage.store import Store, generate_id

CURVE_LENGTH = 21  # as in a default run: 20 snapshots and the final policy


def create_synthetic_store(
    store_uri: str,
    spec: Mapping[str, Any],
    get_score: Callable[[Run], float],
    name: str | None = None,
) -> None:
    """Commit every stage of `spec` as the sweep `name`, without computing any.

    Each run's learning curve rises to the normalised score `get_score(run)`.
    """
    plan = make_plan(spec, name=name)
    store = Store.open(store_uri)
    attempt_id = generate_id()
    store.create_if_missing()
    store.append_manifest(plan.manifest)
    reference_returns_by_dataset = {
        dataset.name: dataset.reference for dataset in plan.manifest.datasets
    }
    runs_by_evaluation_key = {run.stages["evaluation"]: run for run in plan.manifest.runs}
    for key, node in plan.nodes.items():
        files = {}
        if run := runs_by_evaluation_key.get(key):
            reference_returns = reference_returns_by_dataset[run.dataset]
            assert reference_returns, f"dataset {run.dataset} has no reference returns"
            random_return, expert_return = reference_returns
            return_increase = (expert_return - random_return) * get_score(run) / 100
            rows = [
                {
                    "step": step,
                    "final": step == CURVE_LENGTH,
                    "return": random_return + return_increase * (step / CURVE_LENGTH) ** 0.5,
                }
                for step in range(1, CURVE_LENGTH + 1)
            ]
            files[EPISODES_FILENAME] = parquet_logs.encode_rows(rows, parquet_logs.EPISODES_SCHEMA)
        checksums = store.write(key, attempt_id, files)
        commit_record = CommitRecord(
            key=key,
            attempt=attempt_id,
            status="done",
            identity=node.identity,
            files=checksums,
            parents={},
            facts={"mode": "synthetic"},
            seconds=0,
            hardware=hardware.get_hardware_info(),
            versions=hardware.get_library_versions(),
        )
        store.commit_attempt(commit_record)
