"""The data files that a user's code reads, and the store's record of their contents.

Which files a stage reads is known only once it has run. So a worker records each file under the
stage's code hash (`CodeVersion.content_hash`), and rejects a file that differs from that record.
The planner compares the record with the files, and derives a new code hash if they differ. Within a
store, all stages with the same code hash have therefore read the same file contents.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from pydantic import BaseModel, ValidationError

from offsweep.core.atomic_files import compute_file_sha256
from offsweep.planning.module_index import DataFile, ModuleIndex
from offsweep.planning.stage_node import hash_json
from offsweep.storage.store import Store, generate_id

RECORD_DIRECTORY = "inputs"


class _ReadRecord(BaseModel, frozen=True):
    """The record that a stage read `file`, and of its content at that time."""

    file: DataFile
    content_hash: str | None


ContentHashes = Mapping[DataFile, str | None]
"""File → the hash of its content, or None if it does not exist or cannot be read."""


def hash_content(path: Path) -> str | None:
    """Hash a file's bytes or a directory's entry names. Return None if it cannot be read."""
    with suppress(OSError):
        if path.is_dir():
            names = [entry.name for entry in path.iterdir()]
            return hash_json(sorted(name for name in names if not name.startswith((".", "__"))))
        if path.is_file():
            status = path.stat()
            return _hash_file(path.absolute(), status.st_ino, status.st_size, status.st_ctime_ns)
    return None


@lru_cache(maxsize=2**16)
def _hash_file(path: Path, *cache_key: int) -> str:
    """`cache_key` is used only by `lru_cache`, so that a modified file is hashed again."""
    return compute_file_sha256(path)


def summarise_hashes(hashes: ContentHashes) -> list[str]:
    """Return one "package:path:hash" string per file, sorted so that the list can be hashed."""
    return sorted(f"{file.package}:{file.path}:{value}" for file, value in hashes.items())


def record_read(store: Store, code_hash: str, file: DataFile, content_hash: str | None) -> bool:
    """Record that the code read `file`. Return False if it is recorded with other content."""
    prefix = f"{RECORD_DIRECTORY}/{code_hash}/{hash_json(file)}"
    if not _load_records(store, prefix):
        record = _ReadRecord(file=file, content_hash=content_hash)
        store.directory.write_atomically(
            f"{prefix}/{generate_id()}.json", record.model_dump_json().encode()
        )
    # Read again, since another worker may have written a record at the same time.
    return all(record.content_hash == content_hash for record in _load_records(store, prefix))


def compare_with_record(
    store: Store, code_hash: str, index: ModuleIndex
) -> tuple[list[DataFile], ContentHashes]:
    """Return the files recorded under `code_hash`, and the current hashes of those that differ."""
    records = _load_records(store, f"{RECORD_DIRECTORY}/{code_hash}")
    current = {record.file: hash_content(record.file.resolve_path(index)) for record in records}
    changed = {
        record.file: current[record.file]
        for record in records
        if record.content_hash != current[record.file]
    }
    return list(current), changed


def _load_records(store: Store, prefix: str) -> list[_ReadRecord]:
    directory = store.directory / prefix

    def load_record(name: str) -> _ReadRecord:
        try:
            return _ReadRecord.model_validate_json(directory.read(name))
        except ValidationError:  # a corrupt record matches no content, so its stages run again
            return _ReadRecord(file=DataFile(path=f"{prefix}/{name}"), content_hash="corrupt")

    names = [name for name in directory.list_names(recursive=True) if name.endswith(".json")]
    return store.map_concurrently(load_record, names)
