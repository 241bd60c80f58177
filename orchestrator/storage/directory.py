"""A directory on any file system that pyarrow supports, with retries on storage errors."""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from posixpath import dirname, join
from typing import Self, TypeVar
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from offsweep.core.errors import InputError, StorageError
from offsweep.storage.retry import RetryPolicy

PARTIAL_SUFFIX = ".part"
PARTIAL_SUFFIX_PATTERN = r"\.[0-9a-f]{8}\.part"
"""The suffix of the temporary file that `write_atomically` writes and then renames."""

Result = TypeVar("Result")


@dataclass(frozen=True)
class StorageDirectory:
    """A local or remote directory. `directory / name` is a subdirectory."""

    file_system: fs.FileSystem
    path: str
    """The path of the directory within `file_system`."""
    uri: str
    """The URI or absolute local path, as shown in messages and passed to other processes."""
    retry_policy: RetryPolicy

    @classmethod
    def from_uri(cls, location: str | Path, retry_policy: RetryPolicy | None = None) -> Self:
        """Return the directory at `location`, a URI or a local path that need not exist.

        `retry_policy` defaults to `RetryPolicy.from_environment()`.

        Raises:
            InputError: The URI contains credentials, or pyarrow cannot open it.
            StorageError: The S3 region lookup fails.
        """
        retry_policy = retry_policy or RetryPolicy.from_environment()
        uri = str(location)
        if "://" not in uri:
            path = str(Path(location).expanduser().absolute())
            return cls(fs.LocalFileSystem(), path, path, retry_policy)
        if _contains_credentials(uri):
            raise InputError(
                "the store URI contains credentials, which would be written to logs; remove them, "
                "and use the service's standard configuration, such as AWS_SECRET_ACCESS_KEY"
            )
        file_system, path = _open_file_system(uri, retry_policy)
        return cls(file_system, path.rstrip("/"), uri, retry_policy)

    def __truediv__(self, relative_path: str) -> Self:
        if "://" in self.uri:
            base_uri, separator, query = self.uri.partition("?")
        else:
            base_uri, separator, query = self.uri, "", ""
        child_uri = join(base_uri, relative_path) + separator + query
        child_path = join(self.path, relative_path)
        return type(self)(self.file_system, child_path, child_uri, self.retry_policy)

    @property
    def is_local(self) -> bool:
        return isinstance(self.file_system, fs.LocalFileSystem)

    @property
    def is_object_storage(self) -> bool:
        return self.file_system.type_name in ("s3", "gcs")

    def with_retry_policy(self, retry_policy: RetryPolicy) -> Self:
        """Return a copy that uses `retry_policy`."""
        return replace(self, retry_policy=retry_policy)

    def with_retry_timeout(self, max_seconds: float) -> Self:
        """Return a copy that retries an operation for at most `max_seconds`."""
        return self.with_retry_policy(self.retry_policy.with_timeout(max_seconds))

    def list_entries(self, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """Return relative path → file or subdirectory. Return {} if this directory does not exist.

        Raises:
            InputError: The directory's path, or one of its ancestors, is a file.
        """
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        try:
            listing = self._call_with_retries("", lambda: self.file_system.get_file_info(selector))
        except NotADirectoryError:
            raise InputError(
                f"{self.uri} is a file, or has a file as an ancestor; specify a directory"
            ) from None
        entries = {}
        for file_info in listing:
            # offsweep writes only UTF-8 names, so any other name belongs to another program.
            with suppress(UnicodeDecodeError):
                relative_path = file_info.path[len(self.path) :].lstrip("/")
                entries[relative_path] = file_info
        return entries

    def match_files(self, pattern: str, recursive: bool = False) -> list[re.Match[str]]:
        """Match the whole relative path of each regular file against `pattern`, in path order."""
        entries = self.list_entries(recursive)
        paths = sorted(path for path, file_info in entries.items() if file_info.is_file)
        regex = re.compile(pattern)
        return [match for match in map(regex.fullmatch, paths) if match]

    def list_names(self, recursive: bool = False) -> list[str]:
        """Return the entries' sorted relative paths, except temporary .part and .DS_Store files."""
        paths = self.list_entries(recursive)
        return sorted(path for path in paths if not path.endswith((PARTIAL_SUFFIX, ".DS_Store")))

    def exists(self, relative_path: str) -> bool:
        """Return whether a file or directory exists at `relative_path`."""
        path = join(self.path, relative_path)
        file_info = self._call_with_retries(
            relative_path, lambda: self.file_system.get_file_info(path)
        )
        return bool(file_info.type != fs.FileType.NotFound)

    def read(self, relative_path: str) -> bytes:
        """Return the content of a file. Raises FileNotFoundError if it does not exist."""

        def read_file() -> bytes:
            with self.file_system.open_input_file(join(self.path, relative_path)) as file:
                return bytes(file.read())

        return self._call_with_retries(relative_path, read_file)

    def write(self, relative_path: str, data: bytes) -> None:
        """Write a file non-atomically. Use it only for files whose readers verify a checksum."""
        path = join(self.path, relative_path)
        self._call_with_retries(relative_path, lambda: self._write_file(path, data))

    def write_atomically(self, relative_path: str, data: bytes) -> None:
        """Write a file atomically, so that a reader never sees partial content."""
        if self.is_object_storage:  # object writes are already atomic
            return self.write(relative_path, data)
        path = join(self.path, relative_path)
        temporary_path = f"{path}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"

        def write_and_rename() -> None:
            try:
                self._write_file(temporary_path, data)
                self.file_system.move(temporary_path, path)
            except OSError:
                with suppress(OSError):
                    self.file_system.delete_file(temporary_path)
                raise

        return self._call_with_retries(relative_path, write_and_rename)

    def delete(self, relative_path: str) -> None:
        """Delete a file. A missing file is not an error: another process may have deleted it."""
        path = join(self.path, relative_path)
        with suppress(FileNotFoundError):
            self._call_with_retries(relative_path, lambda: self.file_system.delete_file(path))

    def _write_file(self, path: str, data: bytes) -> None:
        if not self.is_object_storage:  # object storage has no directories
            self.file_system.create_dir(dirname(path))
        with self.file_system.open_output_stream(path, compression=None) as file:
            file.write(data)

    def _call_with_retries(self, relative_path: str, operation: Callable[[], Result]) -> Result:
        """Call `operation`. `relative_path` is used only to name the file in messages."""
        return self.retry_policy.call_with_retries(operation, lambda: (self / relative_path).uri)


def _open_file_system(uri: str, retry_policy: RetryPolicy) -> tuple[fs.FileSystem, str]:
    """Return the file system of `uri`, and the path within it."""
    is_s3 = uri.startswith("s3://")
    try:
        if is_s3:  # retried, because pyarrow may send a request to look up the bucket's region
            file_system, path = retry_policy.call_with_retries(
                lambda: fs.FileSystem.from_uri(uri), lambda: uri
            )
        else:
            file_system, path = fs.FileSystem.from_uri(uri)
    except StorageError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{uri} cannot be opened: {error}") from None
    return file_system, path


def _contains_credentials(uri: str) -> bool:
    """Return whether `uri` has the form s3://key:secret@bucket, or contains an Azure signature."""
    # urlsplit cannot extract the user information, because the secret may contain a slash.
    _, _, uri_without_scheme = uri.partition("://")
    user_info, at_sign, _ = uri_without_scheme.partition("@")
    has_password = bool(at_sign) and ":" in user_info.partition("/")[0]
    return has_password or any(
        parameter.startswith("sig=") for parameter in urlsplit(uri).query.split("&")
    )
