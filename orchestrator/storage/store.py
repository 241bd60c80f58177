"""The store, which holds every stage's results and is the only source of truth.

A stage's key is the hash of its code version, settings, parents and seed. An attempt is one
execution of a stage. Its output files (artifacts) are in `stages/KEY/ATTEMPT_ID/`, and its commit
record is `done/KEY.ATTEMPT_ID`.

S3 has neither atomic renames nor locks, and a worker that is presumed dead may still be writing.
Each attempt at a stage therefore writes its own files, which are used only once its commit record
exists.
"""

import hashlib
import json
import re
import secrets
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, TypeVar

from offsweep.core.errors import InputError, StorageError, format_suggestion
from offsweep.storage.attempt_resolution import AttemptRef, CommitRecord, resolve_attempts
from offsweep.storage.directory import StorageDirectory
from offsweep.storage.manifest import Manifest
from offsweep.storage.record_history import (
    ID_PATTERN,
    ID_TIME_FORMAT,
    RECORD_FILENAME_PATTERN,
    CorruptRecordError,
    HistoryRecord,
    RecordHistory,
    RecordT,
)
from offsweep.storage.retry import SWEEP_RETRY_CAUSES, RetryPolicy

FORMAT_VERSION = 1
FORMAT_FILENAME = "offsweep.json"
"""The file that identifies a directory as a store, and contains its format version."""
CORRUPT_SUFFIX = ".damaged"
"""The suffix of the empty file, next to a commit record, that marks the attempt as corrupt."""
PLACEHOLDER_FILENAME = ".no-files"
"""An empty file for an attempt without artifacts, since S3 cannot list an empty directory."""
KEY_PATTERN = r"[0-9a-f]{24}"
COMMIT_FILENAME_PATTERN = rf"({KEY_PATTERN})\.([\w-]+)({re.escape(CORRUPT_SUFFIX)})?"
"""Groups: stage key, attempt id, optional CORRUPT_SUFFIX."""
SWEEP_NAME_PATTERN = r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,99}"
"""1 to 100 characters, with no slash, backslash, control character or leading dot."""
INITIAL_RETRY_TIMEOUT_SECONDS = 5
"""Applies while a store is opened or created, so that a wrong location is reported quickly."""
MAX_CONCURRENT_REQUESTS = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


class CorruptArtifactError(OSError):
    """An artifact or commit record is missing, fails its checksum or cannot be parsed."""

    def __init__(self, uri: str, attempt_ref: AttemptRef) -> None:
        description = f"{uri} is corrupt or missing"
        super().__init__(f"{description}; run the sweep again to recompute it")
        self.attempt_ref = attempt_ref
        self.description = description
        self.recomputation_message = f"{description}, so it will be recomputed."


def generate_id() -> str:
    """Return a unique id. Ids sort by creation time."""
    return f"{datetime.now(UTC):{ID_TIME_FORMAT}}-{secrets.token_hex(3)}"


def compute_checksum(data: bytes) -> str:
    """Return the SHA-256 of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class Store:
    """Reads and writes the artifacts, commit records, failures and record histories of a store."""

    directory: StorageDirectory

    @classmethod
    def open(cls, location: str | Path) -> Self:
        """Return the store at `location`, a path or URI that need not exist yet.

        Raises:
            InputError: `location` is inaccessible, is a non-empty directory that is not a store,
                or has an unsupported format version.
        """
        retry_policy = RetryPolicy.from_environment()
        initial_retry_policy = retry_policy.with_timeout(INITIAL_RETRY_TIMEOUT_SECONDS)
        try:
            directory = StorageDirectory.from_uri(location, initial_retry_policy)
            entry_names = directory.list_names()
        except StorageError as error:
            raise InputError(f"the store cannot be opened: {error}") from None
        if directory.is_object_storage and not entry_names:
            bucket = directory.path.partition("/")[0]
            no_retry_policy = retry_policy.with_timeout(0)
            file_system_root = StorageDirectory(
                directory.file_system, path="", uri=directory.uri, retry_policy=no_retry_policy
            )
            with suppress(OSError):  # an access policy may allow only the store's prefix
                if not file_system_root.exists(bucket):
                    raise InputError(f"{location}: there is no bucket {bucket}; create it first")
        directory = directory.with_retry_policy(retry_policy)
        if FORMAT_FILENAME in entry_names:
            _check_format_version(directory)
        elif entry_names:
            raise InputError(
                f"{location} is not an offsweep store and is not empty: it contains "
                f"{entry_names[0]}; specify a store, or a new or empty directory"
            )
        return cls(directory)

    def create_if_missing(self) -> None:
        """Create the store if it does not exist. Raises InputError if it is not writable."""
        directory = self.directory.with_retry_timeout(INITIAL_RETRY_TIMEOUT_SECONDS)
        try:
            if directory.exists(FORMAT_FILENAME):
                self.check_writable()
            else:
                directory.write_atomically(
                    FORMAT_FILENAME, json.dumps({"format": FORMAT_VERSION}).encode()
                )
        except StorageError as error:
            raise InputError(f"the store cannot be written: {error}") from None

    def check_writable(self) -> None:
        """Write a probe file, read it back, and delete it."""
        path = f"probes/{generate_id()}"
        self.directory.write_atomically(path, path.encode())
        if self.directory.read(path) != path.encode():
            raise InputError(f"{(self.directory / path).uri} did not read back as it was written")
        self.directory.delete(path)

    def with_sweep_retries(self) -> Self:
        """Return a copy that retries the errors in SWEEP_RETRY_CAUSES, as a running sweep does."""
        retry_policy = replace(self.directory.retry_policy, retried_causes=SWEEP_RETRY_CAUSES)
        return type(self)(self.directory.with_retry_policy(retry_policy))

    def get_committed_attempts(self) -> dict[str, str]:
        """Return stage key → the id of the attempt that `resolve_attempts` selects."""
        attempt_ids_by_key, corrupt_attempts = self.list_attempts()
        return resolve_attempts(attempt_ids_by_key, corrupt_attempts, self.read_commit_records)

    def list_attempts(self) -> tuple[dict[str, list[str]], set[AttemptRef]]:
        """Return stage key → committed attempt ids, earliest first, and the corrupt attempts."""
        attempt_ids_by_key = defaultdict(list)
        corrupt_attempts = set()
        for match in (self.directory / "done").match_files(COMMIT_FILENAME_PATTERN):
            key, attempt_id, corrupt_suffix = match.groups()
            if corrupt_suffix:
                corrupt_attempts.add((key, attempt_id))
            else:
                attempt_ids_by_key[key].append(attempt_id)
        return dict(attempt_ids_by_key), corrupt_attempts

    def find_commit_record(
        self, key: str, parent_attempts: Mapping[str, str]
    ) -> CommitRecord | None:
        """Return the commit record of an attempt at `key` that read `parent_attempts`, or None.

        `parent_attempts` maps a parent's role, such as `dataset`, to an attempt id. Attempts that
        are marked corrupt are skipped. This lists only `stages/KEY`, and not all of `done`.
        """
        for attempt_id in (self.directory / "stages" / key).list_names():
            path = f"done/{key}.{attempt_id}"
            if self.directory.exists(path) and not self.directory.exists(path + CORRUPT_SUFFIX):
                with suppress(CorruptArtifactError):
                    commit_record = self.read_commit_record(key, attempt_id)
                    if commit_record.parents == parent_attempts:
                        return commit_record
        return None

    def mark_corrupt(self, key: str, attempt_id: str) -> None:
        """Mark an attempt as corrupt, so that it is never selected again.

        Its commit record is kept, so that its children stay valid if the stage's next attempt
        writes files with the same checksums.
        """
        self.directory.write_atomically(f"done/{key}.{attempt_id}{CORRUPT_SUFFIX}", b"")

    def map_concurrently(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Apply `function` to `items`, in a thread pool if the store is remote. Keeps the order."""
        if self.directory.is_local:
            return list(map(function, items))
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(function, items))

    def read_commit_records(
        self, attempt_refs: Iterable[AttemptRef]
    ) -> dict[AttemptRef, CommitRecord]:
        """Return the commit records of `attempt_refs`, omitting any that is missing or corrupt."""

        def read_if_intact(attempt_ref: AttemptRef) -> CommitRecord | None:
            with suppress(CorruptArtifactError):
                return self.read_commit_record(*attempt_ref)
            return None

        commit_records = self.map_concurrently(read_if_intact, attempt_refs)
        return {(record.key, record.attempt): record for record in commit_records if record}

    def read_selected_commit_records(
        self, keys: Set[str], committed_attempts: Mapping[str, str]
    ) -> dict[str, CommitRecord]:
        """Return stage key → commit record of the selected attempt, for the stages `keys`.

        `committed_attempts` is the result of `get_committed_attempts`. A stage is omitted if it is
        not in `committed_attempts`, or if its commit record is missing or corrupt.
        """
        committed_keys = sorted(keys & committed_attempts.keys())
        commit_records = self.read_commit_records(
            (key, committed_attempts[key]) for key in committed_keys
        )
        return {key: commit_record for (key, _), commit_record in commit_records.items()}

    def read_commit_record(self, key: str, attempt_id: str) -> CommitRecord:
        """Return an attempt's commit record. Raises CorruptArtifactError if missing or invalid."""
        path = f"done/{key}.{attempt_id}"
        with suppress(ValueError, FileNotFoundError):
            commit_record = CommitRecord.model_validate_json(self.directory.read(path))
            matches_path = (commit_record.key, commit_record.attempt) == (key, attempt_id)
            if matches_path and commit_record.is_well_formed:
                return commit_record
        raise CorruptArtifactError((self.directory / path).uri, (key, attempt_id))

    def read(self, commit_record: CommitRecord, filename: str) -> bytes:
        """Return the content of the artifact `filename` of a committed attempt.

        Raises:
            CorruptArtifactError: The file is missing, or does not match the recorded checksum.
        """
        path = f"stages/{commit_record.key}/{commit_record.attempt}/{filename}"
        with suppress(FileNotFoundError):
            data = self.directory.read(path)
            if compute_checksum(data) == commit_record.files.get(filename):
                return data
        raise CorruptArtifactError(
            (self.directory / path).uri, (commit_record.key, commit_record.attempt)
        )

    def write(self, key: str, attempt_id: str, artifacts: Mapping[str, bytes]) -> dict[str, str]:
        """Write an attempt's `artifacts` (file name → content). Return file name → checksum."""
        attempt_directory = self.directory / "stages" / key / attempt_id
        self.map_concurrently(
            lambda artifact: attempt_directory.write(*artifact), artifacts.items()
        )
        return {filename: compute_checksum(data) for filename, data in artifacts.items()}

    def commit_attempt(self, commit_record: CommitRecord) -> None:
        """Write `commit_record` atomically. The attempt's artifacts must already be written."""
        key, attempt_id = commit_record.key, commit_record.attempt
        if not commit_record.files:
            self.write(key, attempt_id, {PLACEHOLDER_FILENAME: b""})
        record_json = commit_record.model_dump_json(indent=1)
        self.directory.write_atomically(f"done/{key}.{attempt_id}", record_json.encode())

    def record_failure(self, key: str, reason: str) -> None:
        """Store `reason` as the latest failure of the stage `key`."""
        self.directory.write_atomically(f"failed/{key}.{generate_id()}", reason.encode())

    def read_failures(self) -> dict[str, str]:
        """Return stage key → reason for its latest failure. The stage may have succeeded since."""
        failure_directory = self.directory / "failed"
        matches = failure_directory.match_files(rf"({KEY_PATTERN})\.{ID_PATTERN}")
        latest_filenames = {match[1]: match[0] for match in matches}  # matches are sorted by name
        reasons = {}
        for key, filename in latest_filenames.items():
            reason = failure_directory.read(filename).decode(errors="replace")
            reasons[key] = reason or f"failed/{filename} is empty"
        return reasons

    def get_history(self, sweep_name: str, record_type: type[RecordT]) -> RecordHistory[RecordT]:
        """Return the history of the `record_type` records of the sweep `sweep_name`."""
        directory = self.directory / record_type.directory_name / check_sweep_name(sweep_name)
        return RecordHistory(directory, record_type)

    def append_record(self, sweep_name: str, record: HistoryRecord) -> None:
        """Make `record` the latest record of its type for the sweep `sweep_name`."""
        self.get_history(sweep_name, type(record)).append(record, generate_id())

    def read_latest_record(self, sweep_name: str, record_type: type[RecordT]) -> RecordT | None:
        """Return the sweep's latest record of `record_type`, or None if there is none."""
        return self.get_history(sweep_name, record_type).read_latest()

    def append_manifest(self, manifest: Manifest) -> None:
        """Make `manifest` the latest manifest of its sweep."""
        self.append_record(manifest.name, manifest)

    def list_sweeps(self) -> list[str]:
        """Return the sorted names of the sweeps that have a manifest."""
        # The suffix `.part` is reserved for files that are still being written.
        pattern = f"({SWEEP_NAME_PATTERN})(?<!\\.part)/{RECORD_FILENAME_PATTERN}"
        matches = (self.directory / Manifest.directory_name).match_files(pattern, recursive=True)
        return sorted({match[1] for match in matches})

    def list_sweeps_or_raise(self) -> list[str]:
        """Return the result of `list_sweeps`. Raises InputError if it is empty."""
        sweep_names = self.list_sweeps()
        if not sweep_names:
            raise InputError(f"{self.directory.uri} contains no sweep")
        return sweep_names

    def read_manifest(self, sweep_name: str | None = None) -> Manifest:
        """Return the latest manifest of `sweep_name`, which defaults to the store's only sweep.

        Raises:
            InputError: The sweep does not exist, its latest manifest is corrupt, or `sweep_name`
                is None and the store has several sweeps.
        """
        sweep_names = self.list_sweeps_or_raise()
        if sweep_name is None and len(sweep_names) > 1:
            raise InputError(
                f"{self.directory.uri} contains the sweeps {', '.join(sweep_names)}; "
                "choose one with --sweep, or pass --all to the `report` command"
            )
        if sweep_name is not None and sweep_name not in sweep_names:
            suggestion = format_suggestion(sweep_name, sweep_names)
            raise InputError(f"{self.directory.uri} has no sweep {sweep_name}; {suggestion}")
        sweep_name = sweep_name or sweep_names[0]
        manifest = self.read_latest_record(sweep_name, Manifest)
        if not manifest:
            raise InputError(f"{self.directory.uri} no longer has a sweep {sweep_name}")
        return manifest

    def iter_manifests(self, skip_corrupt: bool = False) -> Iterator[Manifest]:
        """Yield every manifest of every sweep, latest first within a sweep.

        A corrupt manifest raises CorruptRecordError. With `skip_corrupt`, it is instead reported on
        standard error and skipped.
        """
        for sweep_name in reversed(self.list_sweeps()):
            manifest_history = self.get_history(sweep_name, Manifest)
            for filename in reversed(manifest_history.list_filenames()):
                try:
                    yield manifest_history.read(filename)
                except CorruptRecordError as error:
                    if not skip_corrupt:
                        raise CorruptRecordError(
                            f"{error}, so its runs and seeds are unknown; restore or delete it"
                        ) from None
                    print(f"{error}, so it is skipped.", file=sys.stderr)


def _check_format_version(store_directory: StorageDirectory) -> None:
    match = re.search(rb'"format": (\d+)', store_directory.read(FORMAT_FILENAME))
    if not match:
        raise InputError(
            f"{(store_directory / FORMAT_FILENAME).uri} is corrupt; restore it, or if this version "
            f'of offsweep wrote the store, replace its content with {{"format": {FORMAT_VERSION}}}'
        )
    version = int(match[1])
    if version != FORMAT_VERSION:
        raise InputError(
            f"{store_directory.uri} has store format version {version}, but this installation "
            f"supports version {FORMAT_VERSION}; upgrade offsweep to open it"
        )


def check_sweep_name(sweep_name: str) -> str:
    """Return `sweep_name`. Raises InputError if it cannot be used as a directory name."""
    if not re.fullmatch(SWEEP_NAME_PATTERN, sweep_name) or sweep_name.endswith(".part"):
        raise InputError(
            f"the sweep name {sweep_name!r} cannot be used as a directory name; set another with "
            "--name (1 to 100 characters, with no slash, backslash, control character, leading dot "
            "or .part suffix)"
        )
    return sweep_name
