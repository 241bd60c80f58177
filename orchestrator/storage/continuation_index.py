"""The index of finished training stages by continuation key, in `continuations/`.

An entry is an empty file, `CONTINUATION_KEY/STAGE_KEY.ATTEMPT_ID`. Losing one costs only
retraining, and changes no result.
"""

from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.store import COMMIT_FILENAME_PATTERN, Store

INDEX_DIRECTORY = "continuations"


def add_index_entry(store: Store, continuation_key: str, record: CommitRecord) -> None:
    """Call this before committing `record`, so that a crash cannot leave it unindexed."""
    directory = store.directory / INDEX_DIRECTORY / continuation_key
    directory.write(f"{record.key}.{record.attempt}", b"")


def list_continuation_keys(store: Store) -> set[str]:
    return set((store.directory / INDEX_DIRECTORY).list_names())


def read_indexed_records(store: Store, continuation_key: str) -> list[CommitRecord]:
    """Return the intact commit records of the entries under `continuation_key`."""
    directory = store.directory / INDEX_DIRECTORY / continuation_key
    matches = directory.match_files(COMMIT_FILENAME_PATTERN)
    return list(store.read_commit_records((match[1], match[2]) for match in matches).values())
