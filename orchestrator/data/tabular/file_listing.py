"""Expanding a dataset's `path`, with its directories and glob patterns, into a list of files."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from offsweep.core.errors import InputError, format_suggestion, prefix_errors
from offsweep.core.names import get_natural_sort_key, normalize_unicode
from offsweep.data.tabular.file_formats import get_format
from offsweep.spec.datasets import COMPRESSION_SUFFIXES

MAX_FILE_COUNT = 100_000
# Hidden files, the metadata of Spark and Ray Data, and the lock files of Office.
IGNORED_PREFIXES = ".", "_", "~$"


def list_files(paths: Sequence[Path]) -> list[Path]:
    """Return the files that `paths` name, in natural order: `day9` comes before `day10`."""
    files: list[Path] = []
    for path in paths:
        if len(paths) == 1:
            files += _expand_path(path)
        else:
            with prefix_errors(path):
                files += _expand_path(path)
    if len(files) > MAX_FILE_COUNT:
        raise InputError(f"there are {len(files):,} files, and the limit is {MAX_FILE_COUNT:,}")
    files.sort(key=lambda file: get_natural_sort_key(normalize_unicode(str(file)).casefold()))
    _check_no_copies(files)
    return files


def _expand_path(path: Path) -> list[Path]:
    path = _find_spelling(path)
    if path.is_file():
        return [path]
    if path.is_dir():
        return _list_directory(path)
    root = next((parent for parent in path.parents if parent.is_dir()), Path())
    pattern = str(path.relative_to(root))
    if glob.escape(pattern) == pattern:
        names = [entry.name for entry in sorted(path.parent.glob("*"))]
        suggestion = f"; {format_suggestion(path.name, names)}" if names else ""
        raise InputError(f"there is no such file{suggestion}")
    # Unlike Path.glob, this skips hidden files, as a shell does.
    matches = [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    files = [match for match in matches if match.is_file() and not match.name.startswith("~$")]
    files = files or [
        file for match in matches if match.is_dir() for file in _list_directory(match)
    ]
    if not files:
        raise InputError("no file matches the pattern")
    return files


def _find_spelling(path: Path) -> Path:
    """Return the existing path that equals `path` after Unicode normalisation, or else `path`."""
    if str(path).isascii() or path.exists():
        return path
    parent, name = _find_spelling(path.parent), normalize_unicode(path.name)
    matches = (entry for entry in parent.glob("*") if normalize_unicode(entry.name) == name)
    return next(matches, parent / path.name)


def _list_directory(directory: Path) -> list[Path]:
    """Return the table files in `directory` and its subdirectories, which must have one format."""
    files = []
    for parent, subdirectories, filenames in os.walk(directory):
        subdirectories[:] = [
            name for name in subdirectories if not name.startswith(IGNORED_PREFIXES)
        ]
        files += [Path(parent, name) for name in filenames if not name.startswith(IGNORED_PREFIXES)]
    files = list(filter(get_format, files))
    # Beside other tables, a .txt file is documentation.
    files = [file for file in files if file.suffix.lower() != ".txt"] or files
    examples = {get_format(file): file for file in sorted(files, reverse=True)}
    if not files:
        raise InputError("the directory has no CSV, Excel, Parquet, NPZ or HDF5 file")
    if len(examples) > 1:
        names = " and ".join(str(file.relative_to(directory)) for file in examples.values())
        raise InputError(
            f"the directory has files of several formats, such as {names}; select the dataset's "
            f"with a pattern, such as {directory / '*'}{min(files).suffix}"
        )
    return files


def _check_no_copies(files: Sequence[Path]) -> None:
    """Raise InputError if a file is listed twice, or both compressed and uncompressed."""
    files_by_key: dict[str, Path] = {}
    for file in files:
        is_compressed = file.suffix.lower() in COMPRESSION_SUFFIXES
        key = os.path.normpath(file.with_suffix("") if is_compressed else file)
        if key in files_by_key:
            raise InputError(
                f"both {files_by_key[key]} and {file} are selected, so their rows would count "
                "twice; select only one"
            )
        files_by_key[key] = file
