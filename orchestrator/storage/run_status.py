"""The status of each run, during and after a sweep."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from offsweep.storage.artifact_names import EPISODES_FILENAME
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.heartbeat import read_heartbeats
from offsweep.storage.integrity import IntegrityChecker, IntegrityResult
from offsweep.storage.manifest import Manifest, Run
from offsweep.storage.store import CorruptArtifactError, Store

if TYPE_CHECKING:
    import pandas as pd


class StoreSnapshot:
    """The committed and failed stages of a store, listed once to look up the status of many runs.

    The stages that `integrity_result` reports as corrupt count as unfinished. A stage's selected
    attempt is the one that `resolve_attempts` chooses among its committed attempts.
    """

    def __init__(self, store: Store, integrity_result: IntegrityResult | None = None) -> None:
        integrity_result = integrity_result or IntegrityResult(store.get_committed_attempts())
        self.store = store
        self.committed_attempts = integrity_result.committed_attempts
        self.corruption_messages = integrity_result.corruption_messages
        # A corrupt stage was committed, so any failure recorded for it predates that commit.
        self._failure_reasons = {
            key: reason
            for key, reason in store.read_failures().items()
            if key not in self.corruption_messages
        }
        self._commit_records = {
            key: commit_record
            for (key, attempt_id), commit_record in integrity_result.commit_records.items()
            if self.committed_attempts.get(key) == attempt_id
        }
        self._episode_logs: dict[str, bytes] = {}

    def read_commit_record(self, key: str) -> CommitRecord:
        """Return the commit record of the selected attempt at the stage `key`."""
        return self._commit_records.get(key) or self.store.read_commit_record(
            key, self.committed_attempts[key]
        )

    def read_file(self, key: str, filename: str) -> bytes:
        """Return an output file of the selected attempt at the stage `key`."""
        return self.store.read(self.read_commit_record(key), filename)

    def read_episode_log(self, key: str) -> bytes:
        """Return the Parquet episode log of the evaluation stage `key`."""
        return self._episode_logs.get(key) or self.read_file(key, EPISODES_FILENAME)

    def prefetch_results(self, runs: Sequence[Run]) -> None:
        """Cache the commit records and episode logs of `runs`, if the store is remote."""
        if self.store.directory.is_local:
            return

        def prefetch_episode_log(key: str) -> None:
            with suppress(CorruptArtifactError):  # raised again when the caller reads this log
                self._episode_logs[key] = self.read_episode_log(key)

        evaluation_keys = {
            run.stages.get("evaluation", "") for run in runs
        } & self.committed_attempts.keys()
        policy_stage_keys = {run.policy for run in runs}
        self._commit_records = self.store.read_selected_commit_records(
            evaluation_keys | policy_stage_keys, self.committed_attempts
        )
        self.store.map_concurrently(prefetch_episode_log, evaluation_keys)

    def get_unfinished_stages(self, run: Run) -> dict[str, str]:
        """Return stage name → key for the stages of `run` that have no selected attempt."""
        return {name: key for name, key in run.stages.items() if key not in self.committed_attempts}

    def get_run_status(self, run: Run) -> tuple[str, str]:
        """Return the status of `run` (done, diverged, failed or missing) and the reason for it."""
        unfinished_stages = self.get_unfinished_stages(run)
        for stage_name, key in unfinished_stages.items():
            if key in self._failure_reasons:
                return "failed", f"the {stage_name} stage: {self._failure_reasons[key]}"
        # Divergence propagates to child stages, so the last committed stage records it.
        committed_keys = [key for key in run.stages.values() if key in self.committed_attempts]
        if committed_keys:
            try:
                last_record = self.read_commit_record(committed_keys[-1])
            except CorruptArtifactError as error:
                return "failed", str(error)
            if last_record.status == "diverged":
                return "diverged", last_record.facts["reason"]
        if unfinished_stages:
            next_stage_name = next(iter(unfinished_stages))
            return "missing", f"the {next_stage_name} stage has not finished"
        return "done", ""


class RunStatusRow(NamedTuple):
    """The status of one run. The field names are the columns of `Status.runs`."""

    sweep: str
    run: str
    """The run's id."""
    algorithm: str
    dataset: str
    seed: int
    role: str
    """A `SeedRole`: sweep, selection or confirmation."""
    status: str
    """done, diverged, failed, running or waiting. `get_run_status` calls waiting `missing`."""
    detail: str
    """The reason for a failure or divergence, the running stages' progress, or the next stage."""


@dataclass(frozen=True)
class Status:
    """The result of `status`."""

    rows: Sequence[RunStatusRow]
    seconds_left: dict[str, float | None]
    """Sweep name → estimated time remaining, for running sweeps. None until it can be estimated."""
    errors: dict[str, str]
    """Sweep name → error message, for the sweeps whose last command ended with an error."""

    @cached_property
    def runs(self) -> "pd.DataFrame":
        """`rows` as a DataFrame."""
        import pandas as pd  # slow to import, and the `status` command does not need it

        return pd.DataFrame(self.rows, columns=RunStatusRow._fields)


def status(store: str | Path, *, sweep: str | None = None) -> Status:
    """Return the status of the runs in a store. A run with a corrupt file is `waiting`.

    Args:
        store: The path or URI of the store.
        sweep: The name of one sweep, or None for all sweeps.

    Returns:
        One row per run, the time remaining for running sweeps, and the errors that stopped sweeps.

    Raises:
        InputError: `store` is not an offsweep store, it does not contain the requested sweep or
            any sweep, or the latest manifest of a sweep is corrupt.
        StorageError: A file cannot be listed or read.
    """
    opened_store = Store.open(store)
    heartbeats = read_heartbeats(opened_store).values()
    errors = {
        heartbeat.sweep: heartbeat.error
        for heartbeat in heartbeats
        if heartbeat.error and sweep in (None, heartbeat.sweep)
    }
    sweep_names = [sweep] if sweep else opened_store.list_sweeps()
    if errors and set(sweep_names).isdisjoint(opened_store.list_sweeps()):
        return Status([], {}, errors)  # a rejected sweep leaves an error but no manifest
    sweep_names = sweep_names or opened_store.list_sweeps_or_raise()
    manifests = [opened_store.read_manifest(sweep_name) for sweep_name in sweep_names]
    live_heartbeats = [heartbeat for heartbeat in heartbeats if heartbeat.is_alive]
    progress_by_key = {
        key: fraction
        for heartbeat in live_heartbeats
        for key, fraction in heartbeat.running.items()
    }
    seconds_left = {heartbeat.sweep: heartbeat.seconds_left for heartbeat in live_heartbeats}

    integrity_checker = IntegrityChecker(opened_store)
    rows = []
    for manifest in manifests:
        keys = {key for run in manifest.runs for key in run.stages.values()}
        # Verifying stage inputs reads entire datasets, and a running sweep has verified its own.
        is_sweep_running = manifest.name in seconds_left
        runs_to_resume = [] if is_sweep_running else manifest.runs
        integrity_result = integrity_checker.verify_stages(keys, runs_to_resume)
        snapshot = StoreSnapshot(opened_store, integrity_result)
        rows += _build_rows(manifest, snapshot, progress_by_key)
    return Status(rows, seconds_left, errors)


def _build_rows(
    manifest: Manifest, snapshot: StoreSnapshot, progress_by_key: Mapping[str, float]
) -> list[RunStatusRow]:
    """Return one row per run. `progress_by_key` maps a stage key to its completed fraction."""
    rows = []
    for run in manifest.runs:
        run_status, detail = snapshot.get_run_status(run)
        unfinished_stages = snapshot.get_unfinished_stages(run)
        progress_labels = [
            f"{stage_name} {progress_by_key[key]:.0%}"
            for stage_name, key in unfinished_stages.items()
            if key in progress_by_key
        ]
        if progress_labels:
            run_status = "running"
            detail = ", ".join(progress_labels)
        elif run_status == "missing":
            corruption_messages = [
                snapshot.corruption_messages[key]
                for key in unfinished_stages.values()
                if key in snapshot.corruption_messages
            ]
            next_stage_name = next(iter(unfinished_stages))
            run_status = "waiting"
            detail = "; ".join([f"for {next_stage_name}", *corruption_messages])
        run_fields = run.id, run.algorithm, run.dataset, run.seed, run.role
        rows.append(RunStatusRow(manifest.name, *run_fields, run_status, detail))
    return rows
