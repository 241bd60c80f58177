"""One attempt at a stage or a population of stages: verify the inputs, run, and commit.

A population is several training stages that are trained as one vectorised batch.
"""

import pkgutil
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from offsweep.core import hardware
from offsweep.planning.fingerprint import SourceFingerprinter
from offsweep.planning.registry import get_entry_point
from offsweep.planning.stage_node import StageNode
from offsweep.runners.context import StageContext, StageResult
from offsweep.runners.file_tracking import track_and_verify_inputs
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.checkpoints import CheckpointManager
from offsweep.storage.continuation_index import add_index_entry
from offsweep.storage.store import Store, generate_id

# Import paths rather than functions, so that a worker that only evaluates never imports torch.
# A stage of another kind (a measurement) has its entry point in planning/registry.json.
RUNNER_PATHS_BY_KIND = {
    "collect": "offsweep.runners.dataset:run_collection",
    "import": "offsweep.runners.dataset:run_import",
    "train": "offsweep.runners.training:run_training",
    "evaluate": "offsweep.runners.evaluation:run_evaluation",
}

# One instance per process, so that the source code it caches matches the imported modules.
_FINGERPRINTER = SourceFingerprinter()


@dataclass(frozen=True, repr=False)  # Tune's loggers would print every field
class StageAssignment:
    """The work that the driver assigns to one Tune trial."""

    nodes: Sequence[StageNode]
    """The stages to run: one, or several training stages with the same `population_key`."""
    parent_attempts: Mapping[str, str]
    """Stage key → id of its committed attempt, for every parent of `nodes`."""
    checkpoint_seconds: float = 60
    """The interval between checkpoints."""
    device: str = "cpu"
    cpu_count: int = hardware.THREADS_PER_TRIAL

    def get_attempts_by_role(self, node: StageNode) -> dict[str, str]:
        return {role: self.parent_attempts[key] for role, key in node.parents.items()}


def run_attempt(
    assignment: StageAssignment,
    store: Store,
    cache_directory: Path,
    log_metrics: Callable[[StageNode, int, Mapping[str, float]], None] = lambda *arguments: None,
) -> Generator[float, None, list[CommitRecord]]:
    """Yield the completed fraction, and return the commit record of each assigned stage.

    `cache_directory` is on the local disk, and is shared by all trials on the machine.
    """
    start_time = time.monotonic()
    attempt_id = generate_id()

    def create_context(node: StageNode) -> StageContext:
        parents = {
            role: store.read_commit_record(key, assignment.parent_attempts[key])
            for role, key in node.parents.items()
        }
        checkpoints = CheckpointManager(store, node.key, attempt_id, assignment.checkpoint_seconds)
        metrics_logger = partial(log_metrics, node)
        return StageContext(
            node,
            store,
            parents,
            checkpoints,
            cache_directory,
            metrics_logger,
            assignment.device,
            assignment.cpu_count,
        )

    # A stage may have been committed by another driver, or by a trial whose result was lost.
    records = {
        node.key: store.find_commit_record(node.key, assignment.get_attempts_by_role(node))
        for node in assignment.nodes
    }
    contexts = [create_context(node) for node in assignment.nodes if not records[node.key]]
    with track_and_verify_inputs(assignment.nodes[0], store, _FINGERPRINTER):
        results = yield from _run_stages(contexts)
    for context in contexts:
        key = context.node.key
        seconds_per_stage = (time.monotonic() - start_time) / len(contexts)
        records[key] = _commit_result(context, attempt_id, results[key], seconds_per_stage)
    return [record for record in records.values() if record]


def _run_stages(contexts: Sequence[StageContext]) -> Generator[float, None, dict[str, StageResult]]:
    """Return key → result. A stage inherits the divergence of its first diverged parent."""
    # `facts` is the parent's StageResult.metadata, as `_commit_result` stored it.
    results: dict[str, StageResult] = {}
    for context in contexts:
        for parent in context.parents.values():
            if parent.status == "diverged":
                results[context.node.key] = StageResult(divergence_reason=parent.facts["reason"])
                break
    runnable_contexts = [context for context in contexts if context.node.key not in results]
    if not runnable_contexts:
        return results
    first_node = runnable_contexts[0].node
    entry_point = RUNNER_PATHS_BY_KIND.get(first_node.kind) or get_entry_point(
        first_node.code.stage_id
    )
    runner = pkgutil.resolve_name(entry_point)
    with threadpool_limits(hardware.THREADS_PER_TRIAL):
        if first_node.kind == "train":
            new_results = yield from runner(runnable_contexts)
        else:
            result = yield from runner(*runnable_contexts)  # only one context
            new_results = [result]
    keys = [context.node.key for context in runnable_contexts]
    return results | dict(zip(keys, new_results, strict=True))


def _commit_result(
    context: StageContext, attempt_id: str, result: StageResult, seconds: float
) -> CommitRecord:
    node, store = context.node, context.store
    parent_attempts = {role: parent.attempt for role, parent in context.parents.items()}
    # If another attempt has committed meanwhile, keep its record: child stages may refer to it.
    record = store.find_commit_record(node.key, parent_attempts)
    if not record:
        metadata = dict(result.metadata)
        if result.divergence_reason:
            metadata["reason"] = result.divergence_reason
        record = CommitRecord(
            key=node.key,
            attempt=attempt_id,
            status="diverged" if result.divergence_reason else "done",
            identity=node.identity,
            files=store.write(node.key, attempt_id, result.files),
            parents=parent_attempts,
            facts=metadata,
            seconds=seconds,
            hardware=hardware.get_hardware_info(),
            versions=hardware.get_library_versions(),
        )
        if node.continuation_key and record.status == "done":
            add_index_entry(store, node.continuation_key, record)
        store.commit_attempt(record)
    context.checkpoints.delete_checkpoint()
    return record
