"""Pickles a Ray job's payload (the workflow and its arguments), and zips the job's files."""

import io
import shutil
from pathlib import Path
from typing import Any

import cloudpickle

from offsweep.core.errors import InputError
from offsweep.execution.cluster.working_directory import MAX_JOB_UPLOAD_BYTES


def serialize_payload(value: object) -> bytes:
    """Pickle `value`, with each `Path` as a string that is converted back on loading.

    A pickled `Path` names its class's module, which differs between Python versions.
    """

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> Any:
            if isinstance(item, Path):
                return _restore_path, (str(item),)
            return super().reducer_override(item)

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


def create_archive(directory: Path) -> Path:
    """Zip `directory`. Raise `InputError` if the archive reaches Ray's upload limit."""
    archive = Path(shutil.make_archive(str(directory), "zip", directory))
    archive_bytes = archive.stat().st_size
    if archive_bytes >= MAX_JOB_UPLOAD_BYTES:
        raise InputError(
            f"the job's code, files and callbacks are {archive_bytes / 2**20:,.1f} MiB zipped, "
            f"but a Ray job must be less than {MAX_JOB_UPLOAD_BYTES // 2**20} MiB; "
            "install your packages on the nodes"
        )
    return archive


def _restore_path(text: str) -> Path:
    """Wrap `Path`, so that the pickle refers to this function and not to pathlib."""
    return Path(text)
