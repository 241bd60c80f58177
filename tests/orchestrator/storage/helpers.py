"""Helpers shared by the storage tests."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

from offsweep.storage.directory import StorageDirectory
from tests.support import read_commit_records


def get_stage_file_path(store, stage_name, filename):
    """Return the path of a stage's artifact, or of its commit record if `filename` is None."""
    [commit_record] = [
        record
        for record in read_commit_records(store).values()
        if record.identity["name"] == stage_name
    ]
    if filename:
        return Path("store/stages", commit_record.key, commit_record.attempt, filename)
    return Path("store/done", f"{commit_record.key}.{commit_record.attempt}")


def patch_file_system(file_system):
    """Return a context manager within which every newly opened directory uses `file_system`."""
    original_from_uri = StorageDirectory.from_uri

    def open_with_file_system(*args):
        return replace(original_from_uri(*args), file_system=file_system)

    return mock.patch.object(StorageDirectory, original_from_uri.__name__, open_with_file_system)
