"""Deletion of the files that abandoned attempts leave in a store.

A missing commit record does not prove that an attempt is unfinished: the store may be a partial
copy. An uncommitted output is therefore deleted only if a verified artifact replaces it. An
artifact is verified if its attempt is committed and all of the attempt's files match their
checksums.
"""

import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from posixpath import dirname

from offsweep.algorithms.field_types import NonNegative
from offsweep.core.errors import InputError, StorageError
from offsweep.core.validation import validate_arguments
from offsweep.storage.attempt_resolution import CommitRecord, resolve_attempts
from offsweep.storage.checkpoints import CHECKPOINT_PATTERN, find_latest_valid_checkpoint
from offsweep.storage.directory import PARTIAL_SUFFIX_PATTERN, StorageDirectory
from offsweep.storage.heartbeat import HEARTBEAT_FILENAME_PATTERN, read_heartbeats
from offsweep.storage.record_history import ID_PATTERN
from offsweep.storage.store import (
    FORMAT_FILENAME,
    KEY_PATTERN,
    PLACEHOLDER_FILENAME,
    CorruptArtifactError,
    Store,
    generate_id,
)

DEFAULT_MIN_AGE_MINUTES = 60
STAGE_FILE_REGEX = re.compile(rf"stages/({KEY_PATTERN})/([\w-]+)/([^/]+)")
"""Groups: stage key, attempt id, file name."""
TEMPORARY_FILE_REGEX = re.compile(
    rf"running/{HEARTBEAT_FILENAME_PATTERN}|probes/{ID_PATTERN}|.+{PARTIAL_SUFFIX_PATTERN}"
)


@dataclass(frozen=True)
class Cleaned:
    """The result of `clean`. All paths are relative to the store."""

    removed: Sequence[str]
    """The files that were deleted or, in a dry run, would be."""
    freed_bytes: int
    possibly_in_use: Sequence[str]
    """Uncommitted and temporary files that were kept because a running attempt may own them."""
    resume_checkpoints: Sequence[str]
    """The checkpoints that were kept because unfinished stages will resume from them."""
    non_redundant_outputs: Sequence[str]
    """Outputs of uncommitted or corrupt attempts, kept since no verified artifact replaces them."""


@validate_arguments
def clean(
    store: str | Path, *, older_than: NonNegative = DEFAULT_MIN_AGE_MINUTES, dry_run: bool = False
) -> Cleaned:
    """Delete obsolete checkpoints, temporary files and redundant outputs of abandoned attempts.

    Committed results are never deleted, nor are the files of a stage that a sweep is running.

    Args:
        store: The path or URI of the store.
        older_than: An attempt is abandoned once it has written nothing for this many minutes.
        dry_run: If true, report what would be deleted and write nothing to the store.

    Returns:
        The deleted files, their total size, and the files that were kept, by reason.

    Raises:
        InputError: `store` is not an offsweep store, or an argument is invalid.
        StorageError: A file cannot be listed, read or deleted.
    """
    opened_store = Store.open(store)
    store_directory = opened_store.directory
    if not store_directory.exists(FORMAT_FILENAME):
        raise InputError(f"there is no store at {store}")
    current_time = time.time() if dry_run else _read_store_clock(store_directory)
    cutoff_time = current_time - 60 * older_than
    # List the files before the commit records, so that a concurrent commit protects its files.
    entries = store_directory.list_entries(recursive=True)
    files = {path: file_info for path, file_info in sorted(entries.items()) if file_info.is_file}
    recent_paths = {
        path for path, file_info in files.items() if file_info.mtime_ns / 1e9 > cutoff_time
    }
    heartbeats = read_heartbeats(opened_store)
    live_heartbeats = {
        path: heartbeat for path, heartbeat in heartbeats.items() if heartbeat.is_alive
    }
    running_keys = {key for heartbeat in live_heartbeats.values() for key in heartbeat.running}

    classifier = _FileClassifier(opened_store, recent_paths, running_keys)
    # Stage key → attempt id → file names.
    stage_files: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in files:
        if match := STAGE_FILE_REGEX.fullmatch(path):
            key, attempt_id, filename = match.groups()
            stage_files[key][attempt_id].append(filename)
        elif TEMPORARY_FILE_REGEX.fullmatch(path) and path not in live_heartbeats:
            classifier.classify_temporary_file(path)
    for key, filenames_by_attempt in stage_files.items():
        classifier.classify_stage_files(key, filenames_by_attempt)

    deletable_paths = sorted(classifier.deletable_paths)
    if not dry_run:
        _delete_files(opened_store, deletable_paths)
    freed_bytes = sum(files[path].size for path in deletable_paths)
    return Cleaned(
        deletable_paths,
        freed_bytes,
        classifier.possibly_in_use,
        classifier.resume_checkpoints,
        classifier.non_redundant_outputs,
    )


class _FileClassifier:
    """Sorts file paths into the four lists of `Cleaned`. Committed artifacts are in no list."""

    def __init__(self, store: Store, recent_paths: Set[str], running_keys: Set[str]) -> None:
        self._store = store
        self._recent_paths = recent_paths
        self._running_keys = running_keys
        self._attempt_ids_by_key, self._corrupt_attempts = store.list_attempts()
        self._committed_attempts = resolve_attempts(
            self._attempt_ids_by_key, self._corrupt_attempts, store.read_commit_records
        )
        self.deletable_paths: list[str] = []
        self.possibly_in_use: list[str] = []
        self.resume_checkpoints: list[str] = []
        self.non_redundant_outputs: list[str] = []

    def classify_temporary_file(self, path: str) -> None:
        if path in self._recent_paths:
            self.possibly_in_use.append(path)
        else:
            self.deletable_paths.append(path)

    def classify_stage_files(
        self, key: str, filenames_by_attempt: Mapping[str, Sequence[str]]
    ) -> None:
        checkpoint_paths: list[str] = []
        uncommitted_outputs: list[tuple[str, str, str]] = []  # path, attempt id, file name
        for attempt_id, filenames in filenames_by_attempt.items():
            paths = {filename: f"stages/{key}/{attempt_id}/{filename}" for filename in filenames}
            is_committed = self._is_committed(key, attempt_id)
            is_recent = not self._recent_paths.isdisjoint(paths.values())
            if not is_committed and (is_recent or key in self._running_keys):
                self.possibly_in_use += paths.values()
                continue
            for filename, path in paths.items():
                if re.fullmatch(CHECKPOINT_PATTERN, filename):
                    checkpoint_paths.append(path)
                elif not is_committed:
                    uncommitted_outputs.append((path, attempt_id, filename))
        if not (checkpoint_paths or uncommitted_outputs):
            return

        verified_record = self._find_verified_commit_record(key)
        resume_path = None
        if not verified_record:
            resume_path, _ = find_latest_valid_checkpoint(self._store.directory / "stages" / key)
        for path in checkpoint_paths:
            if path == f"stages/{key}/{resume_path}":
                self.resume_checkpoints.append(path)
            else:
                self.deletable_paths.append(path)
        for path, attempt_id, filename in uncommitted_outputs:
            if verified_record and self._is_redundant(path, attempt_id, filename, verified_record):
                self.deletable_paths.append(path)
            else:
                self.non_redundant_outputs.append(path)

    def _is_committed(self, key: str, attempt_id: str) -> bool:
        """Return whether the attempt has a commit record and is not marked corrupt."""
        has_commit_record = attempt_id in self._attempt_ids_by_key.get(key, [])
        return has_commit_record and (key, attempt_id) not in self._corrupt_attempts

    def _find_verified_commit_record(self, key: str) -> CommitRecord | None:
        """Return the selected attempt's commit record if all its checksums match, else None."""
        if key not in self._committed_attempts:
            return None
        try:
            commit_record = self._store.read_commit_record(key, self._committed_attempts[key])
            for filename in commit_record.files:
                self._store.read(commit_record, filename)
        except CorruptArtifactError:
            return None
        return commit_record

    def _is_redundant(
        self, path: str, attempt_id: str, filename: str, verified_record: CommitRecord
    ) -> bool:
        """Return whether the artifact `filename` of `verified_record` replaces the file at `path`.

        It does if that file belongs to a corrupt attempt, or is a complete or truncated copy of the
        artifact.
        """
        if filename not in verified_record.files:
            return filename == PLACEHOLDER_FILENAME  # an empty marker of an attempt with no files
        if (verified_record.key, attempt_id) in self._corrupt_attempts:
            return True
        verified_data = self._store.read(verified_record, filename)
        return verified_data.startswith(self._store.directory.read(path))


def _delete_files(store: Store, paths: Sequence[str]) -> None:
    """Delete `paths` and, in a local store, the attempt directories that become empty."""
    store.map_concurrently(store.directory.delete, paths)
    if store.directory.is_local:
        attempt_directories = {dirname(path) for path in paths if path.startswith("stages/")}
        for attempt_directory in attempt_directories:
            with suppress(OSError):  # the directory is not empty
                Path(store.directory.path, attempt_directory).rmdir()


def _read_store_clock(store_directory: StorageDirectory) -> float:
    """Return the file system's current Unix time, from the modification time of a probe file."""
    probe_directory = store_directory / "probes"
    probe_name = generate_id()
    try:
        probe_directory.write(probe_name, b"")
    except StorageError:  # `clean` must still work on a full disk
        return time.time()
    probe_info = probe_directory.list_entries()[probe_name]
    probe_directory.delete(probe_name)
    return float(probe_info.mtime_ns) / 1e9
