"""Reading and formatting the results of the stages of `diagnose` and `ope`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from offsweep.storage.stage_metadata import StageIdentity
from offsweep.storage.store import Store

SKIP_REASON_KEY = "left_out"
"""The metadata key under which a stage records why it has no result."""
ENVIRONMENT_MISMATCH = (
    "it ran in another environment than the sweep's current one; repeat the `diagnose` or `ope` "
    "command to recompute it in the current environment"
)


class AnalysisResults:
    """The commit records and error messages of the analysis stages with the given `keys`."""

    def __init__(self, store: Store, keys: Iterable[str]) -> None:
        requested_keys = set(keys)
        self._commit_records = store.read_selected_commit_records(
            requested_keys, store.get_committed_attempts()
        )
        uncommitted_keys = requested_keys - self._commit_records.keys()
        self.failures = {
            key: message
            for key, message in store.read_failures().items()
            if key in uncommitted_keys
        }

    def get_metadata(
        self, stages: Mapping[str, str], evaluation: StageIdentity | None = None
    ) -> tuple[dict[str, Any], list[str]]:
        """Return the merged metadata of `stages`, and a message for each stage without a result.

        `stages` maps a stage name to its key. A result is discarded if the stage, or an ancestor,
        ran in a different environment from the sweep's evaluation stage. `evaluation` is that
        stage's identity (the content that its key hashes), or None to skip this check.
        """
        merged_metadata: dict[str, Any] = {}
        skip_messages = []
        for stage_name, key in stages.items():
            metadata = self._get_stage_metadata(key, evaluation)
            merged_metadata |= {
                name: value for name, value in metadata.items() if value is not None
            }
            if reason := merged_metadata.pop(SKIP_REASON_KEY, None):
                skip_messages.append(f"The {stage_name} stage gave no result: {reason}.")
        return merged_metadata, skip_messages

    def is_on_dataset(self, key: str, dataset_key: str) -> bool:
        """Return False if the stage `key` has finished, but on another dataset stage."""
        commit_record = self._commit_records.get(key)
        return not commit_record or commit_record.identity["parents"]["dataset"] == dataset_key

    def _get_stage_metadata(self, key: str, evaluation: StageIdentity | None) -> Mapping[str, Any]:
        if evaluation and self._has_different_environment(key, evaluation):
            return {SKIP_REASON_KEY: ENVIRONMENT_MISMATCH}
        if key in self.failures:
            return {SKIP_REASON_KEY: f"it failed: {self.failures[key]}"}
        commit_record = self._commit_records.get(key)
        if not commit_record:
            return {SKIP_REASON_KEY: "unfinished"}
        if commit_record.status == "diverged":
            return {SKIP_REASON_KEY: commit_record.facts["reason"]}
        return commit_record.facts  # `facts` is the stored key of a stage's metadata

    def _has_different_environment(self, key: str, evaluation: StageIdentity) -> bool:
        commit_record = self._commit_records.get(key)
        if not commit_record:
            return False
        actual_settings = commit_record.identity["settings"]
        expected_settings = evaluation["settings"]
        if "environment" in actual_settings:
            return any(
                actual_settings[name] != expected_settings[name]
                # `files` maps each environment kwarg that is a file path to that file's SHA-256.
                for name in ("environment", "files")
            )
        parent_keys = commit_record.identity["parents"].values()
        return any(self._has_different_environment(parent, evaluation) for parent in parent_keys)


def format_line_counts(texts: Iterable[str], noun: str) -> list[str]:
    """Count each distinct line of the multi-line `texts`, as in `For 3 run(s): LINE`."""
    line_counts = Counter(line for text in texts for line in text.splitlines())
    return [f"For {count} {noun}: {line}" for line, count in line_counts.items()]


def create_number_formatter(format_spec: str) -> Callable[[float], str]:
    """Return a function that formats a number by `format_spec`, and NaN as an empty string."""
    return lambda number: "" if np.isnan(number) else format(number, format_spec)


def format_significant(number: float, digit_count: int) -> str:
    """Round `number` to `digit_count` significant digits. NaN gives an empty string."""
    rounded = float(f"{number:.{digit_count}g}")
    # A second pass, so that 12345 gives 12340 rather than 1.234e+04.
    return "" if np.isnan(number) else f"{rounded:g}"
