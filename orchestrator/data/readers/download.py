"""Resumable HTTP downloads, with a progress bar and SHA-256 verification."""

import sys
from collections.abc import Sequence
from pathlib import Path

import requests
from filelock import FileLock
from rich.console import Console
from rich.markup import escape
from rich.progress import DownloadColumn, Progress

from offsweep.core.atomic_files import compute_file_sha256
from offsweep.core.errors import InputError

TIMEOUT_SECONDS = 30


class ChecksumMismatchError(InputError):
    """The download completed, but the file has the wrong SHA-256."""


def download_file(urls: Sequence[str], path: Path, size_bytes: int, sha256: str) -> None:
    """Download to `path` from the first of `urls` whose content has the checksum `sha256`.

    `size_bytes` is the expected size. If every URL fails, raise InputError. If any served the
    wrong content, the error is a ChecksumMismatchError, and that content is in `{path}.mismatch`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{path.name}.part")
    mismatch_path = path.with_name(f"{path.name}.mismatch")
    failures: list[str] = []
    mismatch_url = None
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():  # another process downloaded it while this one waited for the lock
            return
        for url in urls:
            if failures:
                print(f"{failures[-1]}. Trying {url}", file=sys.stderr)
            try:
                actual_sha256 = _download_and_hash(url, partial_path, size_bytes, sha256)
            except requests.RequestException as error:
                failures.append(f"{url} could not be downloaded: {error}")
                continue
            if actual_sha256 == sha256:
                partial_path.replace(path)
                if mismatch_url:
                    mismatch_path.unlink()
                return
            failures.append(f"{url} has the SHA-256 {actual_sha256}, where {sha256} was expected")
            if mismatch_url:  # keep the first mismatch: `urls` is in decreasing order of trust
                partial_path.unlink()
            else:
                partial_path.replace(mismatch_path)
                mismatch_url = url
    summary = "; ".join(failures)
    if mismatch_url:
        raise ChecksumMismatchError(
            f"{summary}. The file from {mismatch_url} is kept as {mismatch_path}"
        )
    raise InputError(
        f"{summary}. Load the dataset again to resume the download where it stopped, "
        f"or download the file manually to {path}"
    )


def _download_and_hash(url: str, partial_path: Path, size_bytes: int, expected_sha256: str) -> str:
    """Download the rest of `partial_path` from `url`, and return the file's SHA-256."""
    is_resumed = partial_path.exists()
    _resume_download(url, partial_path, size_bytes)
    actual_sha256 = compute_file_sha256(partial_path)
    if is_resumed and actual_sha256 != expected_sha256:
        partial_path.unlink()  # restart, as the earlier bytes may be another host's error page
        return _download_and_hash(url, partial_path, size_bytes, expected_sha256)
    return actual_sha256


def _resume_download(url: str, partial_path: Path, size_bytes: int) -> None:
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    headers = {"Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if offset and response.status_code == requests.codes.range_not_satisfiable:
            return  # the partial file is already complete
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:
            offset = 0  # the server ignored the Range header
        columns = *Progress.get_default_columns(), DownloadColumn()
        with (
            partial_path.open("ab" if offset else "wb") as file,
            Progress(*columns, console=Console(stderr=True)) as progress_bar,
        ):
            task_id = progress_bar.add_task(
                escape(partial_path.stem), total=size_bytes, completed=offset
            )
            for chunk in response.iter_content(2**16):
                written_bytes = file.write(chunk)
                progress_bar.advance(task_id, written_bytes)
                if file.tell() > 2 * size_bytes:
                    return  # far above the expected size, so stop: the response may be unbounded
