"""Checkpoints, from which a new attempt resumes a stage that an earlier attempt did not finish."""

import time

from offsweep.storage.directory import StorageDirectory
from offsweep.storage.store import Store, compute_checksum

CHECKPOINT_PATTERN = r"checkpoint-(\d+)-\w+"
"""A checkpoint's file name: checkpoint-STEP-CHECKSUM."""


def list_checkpoints(stage_directory: StorageDirectory) -> list[tuple[int, str]]:
    """Return (step, "ATTEMPT/FILENAME") for each checkpoint of a stage, highest step first."""
    matches = stage_directory.match_files(f"[^/]+/{CHECKPOINT_PATTERN}", recursive=True)
    return sorted(((int(match[1]), match[0]) for match in matches), reverse=True)


def find_latest_valid_checkpoint(
    stage_directory: StorageDirectory,
) -> tuple[str, bytes] | tuple[None, None]:
    """Return the relative path and content of the highest-step checkpoint with a valid checksum.

    Returns (None, None) if there is none.
    """
    for _, path in list_checkpoints(stage_directory):
        try:
            data = stage_directory.read(path)
        except FileNotFoundError:
            # A running attempt may have deleted this checkpoint after saving a newer one.
            if path not in stage_directory.list_names(recursive=True):
                return find_latest_valid_checkpoint(stage_directory)
            continue
        if path.endswith(compute_checksum(data)):
            return path, data
    return None, None


class CheckpointManager:
    """Saves the checkpoints of one attempt, and reads those of any attempt at the same stage.

    A checkpoint's file name contains its checksum, so a truncated checkpoint is never used.
    """

    def __init__(self, store: Store, key: str, attempt_id: str, interval_seconds: float) -> None:
        self._stage_directory = store.directory / "stages" / key
        self._attempt_id = attempt_id
        self._interval_seconds = interval_seconds
        self._last_save_time = time.monotonic()
        self._last_saved_path: str | None = None

    @property
    def is_due(self) -> bool:
        """Whether `interval_seconds` have passed since the last save, or since construction."""
        return time.monotonic() - self._last_save_time >= self._interval_seconds

    def save_checkpoint(self, step: int, data: bytes) -> None:
        """Write `data` as the checkpoint for `step`, then delete this attempt's previous one."""
        path = f"{self._attempt_id}/checkpoint-{step}-{compute_checksum(data)}"
        self._stage_directory.write(path, data)
        if path != self._last_saved_path:
            self.delete_checkpoint()
        self._last_saved_path = path
        self.restart_interval()

    def restart_interval(self) -> None:
        """Make the next checkpoint due `interval_seconds` from now."""
        self._last_save_time = time.monotonic()

    def read_latest_checkpoint(self) -> bytes | None:
        """Return the highest-step valid checkpoint of any attempt, or None if there is none."""
        _, data = find_latest_valid_checkpoint(self._stage_directory)
        return data

    def delete_checkpoint(self) -> None:
        """Delete this attempt's checkpoint, if it has one."""
        if self._last_saved_path:
            self._stage_directory.delete(self._last_saved_path)
            self._last_saved_path = None
