"""Local file utilities: atomic writes, overwrite protection, checksums and safe filenames."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from offsweep.core.errors import InputError

MAX_SLUG_LENGTH = 100


def check_does_not_exist(path: Path) -> None:
    """Raise InputError if `path` exists."""
    if path.exists():
        raise InputError(f"{path} already exists; remove it, or choose another name")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` atomically if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_slug(text: str) -> str:
    """Convert `text` to a lowercase string that is safe to use in a filename."""
    return re.sub(r"[^a-z0-9.]+", "_", text.lower()).strip("_.")[:MAX_SLUG_LENGTH]
