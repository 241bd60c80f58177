"""Heartbeat files, from which `status` and `clean` read a sweep's progress or fatal error."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel

from offsweep.core.errors import InputError, RunError, StorageError
from offsweep.storage.record_history import ID_PATTERN
from offsweep.storage.store import Store, generate_id

HEARTBEAT_FILENAME_PATTERN = rf"{ID_PATTERN}\.json"
LOCAL_INTERVAL_SECONDS = 2
REMOTE_INTERVAL_SECONDS = 10  # longer, because object storage charges per request
STALE_AFTER_SECONDS = 60  # several intervals, to allow for clock skew between machines

ProgressCallback = Callable[[], tuple[dict[str, float], float | None]]
"""Returns the `running` and `seconds_left` fields of a HeartbeatRecord."""


class HeartbeatRecord(BaseModel, frozen=True):
    """The content of a heartbeat file."""

    sweep: str
    """The sweep's name."""
    running: dict[str, float]
    """Stage key → completed fraction, for the running stages."""
    seconds_left: float | None
    """The estimated time until the sweep finishes, or None if there is no estimate."""
    time: float
    """The Unix time at which the record was written."""
    host: str
    pid: int
    error: str | None = None
    """The message of the error that stopped the sweep. Set only in the final heartbeat."""

    @property
    def is_alive(self) -> bool:
        """Whether the record is recent, has no error, and its process may still be running."""
        has_exited = self.host == socket.gethostname() and not psutil.pid_exists(self.pid)
        is_recent = time.time() - self.time < STALE_AFTER_SECONDS
        return is_recent and not (has_exited or self.error)


class HeartbeatWriter:
    """A context manager that rewrites a heartbeat file periodically from a background thread.

    It also uploads the file at `local_log_path` to the store whenever that file has grown.
    """

    def __init__(
        self,
        store: Store,
        sweep_name: str,
        get_progress: ProgressCallback = lambda: ({}, None),
        local_log_path: Path | None = None,
    ) -> None:
        self._store = store
        self._sweep_name = sweep_name
        self._get_progress = get_progress
        self._local_log_path = local_log_path
        self.heartbeat_path = f"running/{generate_id()}.json"
        self._stored_log_path = f"logs/{sweep_name}-{generate_id()}.log"
        self.log_uri = (store.directory / self._stored_log_path).uri
        # A failed write needs no retry, because the next heartbeat repeats it.
        self._directory_without_retries = store.directory.with_retry_timeout(0)
        self._uploaded_log_size = 0
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._write_until_stopped, daemon=True)

    def __enter__(self) -> Self:
        clear_sweep_errors(self._store, self._sweep_name)
        self._store.directory.write_atomically(self.heartbeat_path, self._serialize_heartbeat())
        self._thread.start()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._stop_event.set()
        self._thread.join()
        with suppress(OSError):  # a leftover heartbeat expires after STALE_AFTER_SECONDS
            if isinstance(error, InputError | RunError | StorageError):
                final_heartbeat = self._serialize_heartbeat(str(error))
                self._directory_without_retries.write_atomically(
                    self.heartbeat_path, final_heartbeat
                )
            else:
                self._directory_without_retries.delete(self.heartbeat_path)
            self._upload_log()

    def _write_until_stopped(self) -> None:
        is_local = self._store.directory.is_local
        interval_seconds = LOCAL_INTERVAL_SECONDS if is_local else REMOTE_INTERVAL_SECONDS
        while not self._stop_event.wait(interval_seconds):
            try:
                self._directory_without_retries.write_atomically(
                    self.heartbeat_path, self._serialize_heartbeat()
                )
                self._upload_log()
            except OSError as error:
                # Warn of a storage outage here, since the workers' warnings go only to the log.
                self._store.directory.retry_policy.print_retry_warning(str(error))

    def _upload_log(self) -> None:
        if self._local_log_path and self._local_log_path.stat().st_size > self._uploaded_log_size:
            content = self._local_log_path.read_bytes()
            self._directory_without_retries.write_atomically(self._stored_log_path, content)
            self._uploaded_log_size = len(content)

    def _serialize_heartbeat(self, error_message: str | None = None) -> bytes:
        running_fractions, seconds_left = self._get_progress()
        heartbeat = HeartbeatRecord(
            sweep=self._sweep_name,
            running=running_fractions,
            seconds_left=seconds_left,
            time=time.time(),
            host=socket.gethostname(),
            pid=os.getpid(),
            error=error_message,
        )
        return heartbeat.model_dump_json().encode()


def read_heartbeats(store: Store) -> dict[str, HeartbeatRecord]:
    """Return the readable heartbeats by path within the store, earliest-started first."""
    heartbeats = {}
    for match in (store.directory / "running").match_files(HEARTBEAT_FILENAME_PATTERN):
        path = f"running/{match[0]}"
        # The file may be deleted as its sweep ends, or truncated by a power failure.
        with suppress(FileNotFoundError, ValueError):
            heartbeats[path] = HeartbeatRecord.model_validate_json(store.directory.read(path))
    return heartbeats


def clear_sweep_errors(store: Store, sweep_name: str) -> None:
    """Delete the heartbeats that record the errors of earlier commands on `sweep_name`."""
    for path, heartbeat in read_heartbeats(store).items():
        if heartbeat.sweep == sweep_name and heartbeat.error:
            store.directory.delete(path)
