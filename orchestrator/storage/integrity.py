"""Read-only detection of the stored stages that must be recomputed because a file is corrupt.

A sweep, `status` and `--dry-run` all use this module, so that they agree.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from offsweep.storage.artifact_names import (
    DATASET_FILENAME,
    EPISODES_FILENAME,
    POLICY_FILENAME,
    TRAINING_LOG_FILENAME,
    WEIGHTS_FILENAME,
)
from offsweep.storage.attempt_resolution import AttemptRef, CommitRecord, resolve_attempts
from offsweep.storage.manifest import Run
from offsweep.storage.store import CorruptArtifactError, Store

# Glob patterns of artifact file names. A stage's results are always verified. The files that only
# its children read are verified only if a child has yet to run.
RESULT_PATTERNS = (
    EPISODES_FILENAME,
    TRAINING_LOG_FILENAME,
    POLICY_FILENAME,
)
TRAINING_INPUT_PATTERNS = DATASET_FILENAME, WEIGHTS_FILENAME
EVALUATION_INPUT_PATTERNS = ("snapshot-*",)  # the policy at intermediate training steps


@dataclass(frozen=True)
class IntegrityResult:
    """The result of `IntegrityChecker.verify_stages`."""

    committed_attempts: dict[str, str]
    """Stage key → selected attempt id, with the corrupt attempts excluded."""
    errors: Sequence[CorruptArtifactError] = ()
    """One error for each attempt that was found to be corrupt."""
    commit_records: Mapping[AttemptRef, CommitRecord] = field(default_factory=dict)
    """The commit records that were read during verification."""

    @property
    def corruption_messages(self) -> dict[str, str]:
        """Stage key → a message that names the stage's corrupt file."""
        return {error.attempt_ref[0]: error.description for error in self.errors}


@dataclass(frozen=True)
class _VerificationTask:
    attempt_ref: AttemptRef
    filename_patterns: Set[str]


class IntegrityChecker:
    """Verifies commit records and artifact checksums, caching successes between calls."""

    def __init__(self, store: Store) -> None:
        self._commit_records: dict[AttemptRef, CommitRecord] = {}
        self._store = store
        self._verified_patterns: dict[AttemptRef, set[str]] = defaultdict(set)

    def verify_stages(self, keys: Set[str], runs: Sequence[Run]) -> IntegrityResult:
        """Verify the results of the finished stages in `keys`, and the inputs of the others.

        `runs` gives the stages' dependencies. A corrupt stage counts as unfinished, so its inputs
        must be verified too. Verification repeats until a pass finds no more corrupt attempts.
        """
        attempt_ids_by_key, corrupt_attempts = self._store.list_attempts()
        all_errors: list[CorruptArtifactError] = []
        while True:
            committed_attempts = resolve_attempts(
                attempt_ids_by_key, corrupt_attempts, self._store.read_commit_records
            )
            tasks = []
            for key, patterns in _select_filename_patterns(keys, runs, committed_attempts).items():
                attempt_ref = key, committed_attempts[key]
                unverified_patterns = patterns - self._verified_patterns[attempt_ref]
                if unverified_patterns:
                    tasks.append(_VerificationTask(attempt_ref, unverified_patterns))
            new_errors = [
                error
                for error in self._store.map_concurrently(self._verify_attempt, tasks)
                if error
            ]
            if not new_errors:
                return IntegrityResult(committed_attempts, all_errors, self._commit_records)
            all_errors += new_errors
            corrupt_attempts |= {error.attempt_ref for error in new_errors}

    def _verify_attempt(self, task: _VerificationTask) -> CorruptArtifactError | None:
        """Return the error for the first corrupt file, or None if all files are intact."""
        try:
            commit_record = self._read_commit_record(task.attempt_ref)
            self._verify_parent_commit_records(commit_record)
            for filename in commit_record.files:
                if any(fnmatchcase(filename, pattern) for pattern in task.filename_patterns):
                    self._store.read(commit_record, filename)
        except CorruptArtifactError as error:
            return error
        self._verified_patterns[task.attempt_ref] |= task.filename_patterns
        return None

    def _verify_parent_commit_records(self, commit_record: CommitRecord) -> None:
        """Raise CorruptArtifactError for this attempt if a parent's commit record is unreadable.

        Without that record's checksums, a recomputed parent cannot be compared with the artifacts
        that this attempt read.
        """
        for role, parent_attempt_id in commit_record.parents.items():
            parent_key = commit_record.identity["parents"][role]
            try:
                self._read_commit_record((parent_key, parent_attempt_id))
            except CorruptArtifactError:
                file_description = (
                    f"done/{parent_key}.{parent_attempt_id}, the commit record of a parent of "
                    f"stage {commit_record.key},"
                )
                attempt_ref = commit_record.key, commit_record.attempt
                raise CorruptArtifactError(file_description, attempt_ref) from None

    def _read_commit_record(self, attempt_ref: AttemptRef) -> CommitRecord:
        if attempt_ref not in self._commit_records:
            self._commit_records[attempt_ref] = self._store.read_commit_record(*attempt_ref)
        return self._commit_records[attempt_ref]


def _select_filename_patterns(
    keys: Set[str], runs: Sequence[Run], committed_attempts: Mapping[str, str]
) -> dict[str, set[str]]:
    """Return stage key → patterns of the files to verify, for the committed stages in `keys`."""
    committed_keys = sorted(keys & committed_attempts.keys())
    patterns_by_key = {key: set(RESULT_PATTERNS) for key in committed_keys}
    for run in runs:
        stage_keys = list(run.stages.values())  # parents first
        for index, (stage_name, key) in enumerate(run.stages.items()):
            if key in committed_attempts or key not in keys:
                continue
            is_evaluation = stage_name == "evaluation"
            # `run.policy` is the key of the stage that trains the policy.
            input_keys = [run.policy] if is_evaluation else stage_keys[:index]
            input_patterns = EVALUATION_INPUT_PATTERNS if is_evaluation else TRAINING_INPUT_PATTERNS
            for input_key in input_keys:
                if input_key in patterns_by_key:
                    patterns_by_key[input_key].update(input_patterns)
    return patterns_by_key
