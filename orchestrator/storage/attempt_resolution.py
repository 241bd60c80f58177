"""Commit records, and the selection of one attempt per stage when several are committed.

An attempt is one execution of a stage. Two attempts on different hardware may produce different
files, and a child stage is valid only for the files that it read. So the selected attempt is the
earliest-started one whose inputs are identical to the files of its parents' selected attempts.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel

from offsweep.storage.artifact_names import TRAINER_STATE_FILENAME, TRAINING_LOG_FILENAME
from offsweep.storage.stage_metadata import StageIdentity

UNREAD_FILENAMES = TRAINER_STATE_FILENAME, TRAINING_LOG_FILENAME


class CommitRecord(BaseModel, frozen=True):
    """The record that commits an attempt. It is written after all of the attempt's artifacts."""

    key: str
    """The stage key."""
    attempt: str
    """The attempt id."""
    status: Literal["done", "diverged"]
    identity: StageIdentity
    """The values that `key` is the hash of. Its `parents` maps each role to a stage key."""
    files: dict[str, str]
    """Artifact file name → SHA-256."""
    parents: dict[str, str]
    """A parent's role, such as `dataset` → the id of the attempt whose artifacts were read."""
    facts: dict[str, Any]
    """Metadata returned by the stage, such as its execution mode or the reason for divergence."""
    seconds: float
    """The attempt's wall-clock time, divided by the number of stages that it computed together."""
    hardware: dict[str, Any]
    versions: dict[str, str]
    """Library name → version."""

    @property
    def inputs_of_children(self) -> dict[str, str]:
        """The items of `files` on which another stage's result can depend."""
        return {
            name: checksum for name, checksum in self.files.items() if name not in UNREAD_FILENAMES
        }

    @property
    def is_well_formed(self) -> bool:
        """Whether `identity` and `facts` contain all required entries."""
        has_all_parents = self.identity["parents"].keys() >= self.parents.keys()
        return has_all_parents and (self.status == "done" or "reason" in self.facts)


AttemptRef = tuple[str, str]
"""A reference to one attempt: (stage key, attempt id)."""

CommitRecordReader = Callable[[Iterable[AttemptRef]], Mapping[AttemptRef, CommitRecord]]
"""Reads the commit records of the given attempts, omitting any that is missing or corrupt."""


def resolve_attempts(
    attempt_ids_by_key: Mapping[str, Sequence[str]],
    corrupt_attempts: set[AttemptRef],
    read_commit_records: CommitRecordReader,
) -> dict[str, str]:
    """Select one committed attempt per stage.

    Args:
        attempt_ids_by_key: Stage key → the ids of its committed attempts, earliest first.
        corrupt_attempts: The attempts that are marked corrupt, which are never selected.
        read_commit_records: Reads commit records, needed only if a stage has several attempts.

    Returns:
        Stage key → selected attempt id. Stages without an eligible attempt are omitted.
    """
    intact_ids_by_key = {
        key: [attempt_id for attempt_id in attempt_ids if (key, attempt_id) not in corrupt_attempts]
        for key, attempt_ids in attempt_ids_by_key.items()
    }
    all_attempts = [
        (key, attempt_id)
        for key, attempt_ids in attempt_ids_by_key.items()
        for attempt_id in attempt_ids
    ]
    competing_attempts = [
        (key, attempt_id) for key, attempt_id in all_attempts if len(attempt_ids_by_key[key]) > 1
    ]
    commit_records = read_commit_records(competing_attempts)

    def have_identical_files(key: str, first_id: str, second_id: str) -> bool:
        if first_id == second_id:
            return True
        first_record = commit_records.get((key, first_id))
        second_record = commit_records.get((key, second_id))
        return bool(
            first_record
            and second_record
            and first_record.inputs_of_children == second_record.inputs_of_children
        )

    # If all attempts at a stage have identical files, the choice cannot invalidate a child stage.
    if all(
        have_identical_files(key, attempt_ids_by_key[key][0], attempt_id)
        for key, attempt_id in competing_attempts
    ):
        return {key: intact_ids[0] for key, intact_ids in intact_ids_by_key.items() if intact_ids}
    commit_records = read_commit_records(all_attempts)

    @cache
    def select_attempt(key: str) -> str | None:
        for attempt_id in intact_ids_by_key[key]:
            commit_record = commit_records.get((key, attempt_id))
            if has_up_to_date_inputs(commit_record):
                return attempt_id
        return None

    def has_up_to_date_inputs(commit_record: CommitRecord | None) -> bool:
        """Return whether the attempt's inputs equal the files of its parents' selected attempts."""
        if not commit_record:
            return True  # select it, so that a later read reports its commit record as corrupt
        for role, parent_attempt_id in commit_record.parents.items():
            parent_key = commit_record.identity["parents"][role]
            # A corrupt parent invalidates its children only once it is recomputed and differs.
            if not intact_ids_by_key.get(parent_key):
                continue
            selected_parent_id = select_attempt(parent_key) or ""
            if not have_identical_files(parent_key, parent_attempt_id, selected_parent_id):
                return False
        return True

    selected_ids = {key: select_attempt(key) for key in intact_ids_by_key}
    return {key: attempt_id for key, attempt_id in selected_ids.items() if attempt_id}
