"""Computes the stages of a plan that are missing from a store."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

from rich.console import Console

from offsweep.algorithms.step_schedule import should_compile
from offsweep.compilation import toolchain
from offsweep.core.errors import RunError, StorageError
from offsweep.core.progress import run_to_completion
from offsweep.execution.cluster import working_directory
from offsweep.execution.driver_process import (
    LOG_FILENAME,
    WORKING_DIRECTORY,
    create_temporary_directory,
    run_driver,
)
from offsweep.execution.learner_check import LearnerChecker
from offsweep.execution.messages import ExecutionRequest
from offsweep.execution.options import ExecutionOptions
from offsweep.execution.preflight import PreflightCheck, get_software_versions
from offsweep.execution.progress_display import ProgressDisplay, ProgressTracker
from offsweep.execution.recording import record_with_rollback
from offsweep.planning.planner import Plan
from offsweep.planning.stage_node import StageNode
from offsweep.runners.attempt import StageAssignment, run_attempt
from offsweep.storage.heartbeat import HeartbeatWriter, clear_sweep_errors
from offsweep.storage.integrity import IntegrityChecker
from offsweep.storage.record_history import HistoryRecord
from offsweep.storage.store import Store, check_sweep_name

MAX_RECOMPUTE_ROUNDS = 10
"""A round computes the missing stages and verifies all files. Corruption needs another round."""


class Executor:
    """Computes a plan's missing stages on Ray, and prints the progress to standard error."""

    def __init__(
        self,
        store: Store,
        options: ExecutionOptions,
        callbacks: bytes,
        quiet: bool,
        is_job: bool = False,
    ) -> None:
        """`callbacks` is a pickled list of Tune callbacks or their import paths.

        `is_job` means that this runs as a Ray job, so the user's code is already on the cluster.
        """
        self.console = Console(
            stderr=True,
            quiet=quiet,
            markup=False,
            emoji=False,
            highlight=False,
            soft_wrap=True,
            force_jupyter=False,
        )
        self.store = store
        self._options = options
        self._callbacks = callbacks
        self._should_upload_code = bool(options.address) and not is_job
        # On a cluster, the workers use their own C++ compilers, so the local one is irrelevant.
        self._should_check_compiler = not options.address
        self._integrity_checker = IntegrityChecker(store)
        self.learner_checker = LearnerChecker()

    def run_plan(self, plan: Plan, always_record_manifest: bool = True) -> None:
        """Print the plan's stage counts, record its manifest, and compute its missing stages.

        If `always_record_manifest` is false, the manifest is recorded only if a stage is missing.
        """
        sweep_name = check_sweep_name(plan.manifest.name)
        committed_attempts = self._verify_stored_stages(plan)
        missing = _find_missing_nodes(plan, committed_attempts, failed_keys=set())
        self.console.print(
            f"{sweep_name}: {len(plan.manifest.runs):,} runs share {len(plan.nodes):,} stages; "
            f"{len(plan.nodes) - len(missing):,} stored, {len(missing):,} to compute."
        )
        if plan.manifest.auto_precision:
            self.console.print(f"precision: auto is {plan.manifest.auto_precision} in this sweep.")
        record = plan.manifest if missing or always_record_manifest else None
        self._compute_until_complete(plan, committed_attempts, record)

    def compute_missing_stages(self, plan: Plan, record: HistoryRecord | None = None) -> None:
        """Append `record` to the sweep's history, and compute the plan's missing stages.

        An `InputError` may roll back the append: see `record_with_rollback`.
        """
        self._compute_until_complete(plan, self._verify_stored_stages(plan), record)

    def _compute_until_complete(
        self, plan: Plan, committed_attempts: dict[str, str], record: HistoryRecord | None
    ) -> None:
        """Compute and verify until each stage is stored intact, failed, or blocked by a failure."""
        self.learner_checker.check_plan(plan)
        store, sweep_name = self.store, plan.manifest.name
        failed_keys: set[str] = set()
        missing = _find_missing_nodes(plan, committed_attempts, failed_keys)
        with record_with_rollback(store, sweep_name, record, missing) if record else nullcontext():
            for _ in range(MAX_RECOMPUTE_ROUNDS):
                if not missing:
                    break
                committed_attempts |= self.import_datasets(missing)
                ray_stages = [node for node in missing if node.key not in committed_attempts]
                if ray_stages:
                    failed_keys |= self._compute_on_ray(plan, ray_stages, committed_attempts)
                committed_attempts = self._verify_stored_stages(plan)
                missing = _find_missing_nodes(plan, committed_attempts, failed_keys)
        if missing:
            raise StorageError(
                f"{len(missing)} stages in {store.directory.uri} are missing or corrupt after "
                f"{MAX_RECOMPUTE_ROUNDS} recomputation rounds"
            )
        clear_sweep_errors(store, sweep_name)

    def _verify_stored_stages(self, plan: Plan) -> dict[str, str]:
        """Mark corrupt attempts, and return stage key → attempt id for the valid ones."""
        verification = self._integrity_checker.verify_stages(plan.nodes.keys(), plan.manifest.runs)
        for error in verification.errors:
            self.store.mark_corrupt(*error.attempt_ref)
            self.console.print(error.recomputation_message)
        return verification.committed_attempts

    def import_datasets(self, nodes: Sequence[StageNode]) -> dict[str, str]:
        """Run the dataset import stages among `nodes`, and return stage key → attempt id.

        They run in this process, because workers may have no access to the user's files.
        """
        committed_attempts = {}
        for node in nodes:
            if node.kind == "import":
                assignment = StageAssignment([node], parent_attempts={})
                stage_generator = run_attempt(assignment, self.store, cache_directory=Path())
                commit_record = run_to_completion(stage_generator)[0]
                committed_attempts[commit_record.key] = commit_record.attempt
        return committed_attempts

    def _compute_on_ray(
        self, plan: Plan, missing: Sequence[StageNode], committed_attempts: Mapping[str, str]
    ) -> set[str]:
        """Run `missing` as Tune trials, and return the keys of the stages that failed."""
        if self._should_check_compiler and any(should_compile(node.settings) for node in missing):
            self._should_check_compiler = False
            if toolchain_error := toolchain.find_toolchain_error():
                self.console.print(toolchain_error)
        tracker = ProgressTracker(missing, stored_count=len(plan.nodes) - len(missing))
        start_time = time.monotonic()
        with create_temporary_directory() as directory_name:
            temporary_directory = Path(directory_name)
            if self._should_upload_code:
                working_directory.build_working_directory(
                    plan.inputs,
                    temporary_directory / WORKING_DIRECTORY,
                    working_directory.MAX_DRIVER_UPLOAD_BYTES,
                )
            log_path = temporary_directory / LOG_FILENAME
            heartbeat = HeartbeatWriter(
                self.store, plan.manifest.name, tracker.get_progress, log_path
            )
            # Local workers import this same installation, so their versions need no check.
            expected_versions = get_software_versions() if self._options.address else {}
            request = ExecutionRequest(
                missing,
                committed_attempts,
                PreflightCheck(
                    self.store.directory.uri, heartbeat.heartbeat_path, expected_versions
                ),
                plan.checkpoint_seconds,
                self._options,
                self._callbacks,
            )
            with heartbeat, ProgressDisplay(tracker, self.console) as display:
                try:
                    run_driver(request, temporary_directory, display.handle_message)
                except RunError as error:
                    raise RunError(f"{error}; its log is {heartbeat.log_uri}") from None
        elapsed = timedelta(seconds=round(time.monotonic() - start_time))
        self.console.print(f"{tracker}, after {elapsed}.")
        if tracker.failed_keys:
            self.console.print(f"The tracebacks are in {heartbeat.log_uri}")
        return tracker.failed_keys


def _find_missing_nodes(
    plan: Plan, committed_attempts: Mapping[str, str], failed_keys: set[str]
) -> list[StageNode]:
    """Return the uncommitted stages, excluding failed stages and their descendants."""
    missing: dict[str, StageNode] = {}
    for key, node in plan.nodes.items():
        parent_keys = node.parents.values()
        can_run = all(parent in committed_attempts or parent in missing for parent in parent_keys)
        if can_run and key not in committed_attempts and key not in failed_keys:
            missing[key] = node
    return list(missing.values())
