"""Importing a user's code from a reference, a string `module:name` or `file.py:name`."""

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import ParamSpec, TypeVar

from offsweep.core.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class ImportDirectories:
    """The absolute directories that a user's code needs on `sys.path`."""

    prepended: tuple[str, ...] = ()
    """Searched first: the directory of each file that was given as `file.py:name`."""
    appended: tuple[str, ...] = ()
    """Searched last, so that they shadow no library: for example, the spec's directory."""

    def merge_with(self, later: "ImportDirectories") -> "ImportDirectories":
        """Return what adding `self` and then `later` to `sys.path` gives, without duplicates."""
        prepended = dict.fromkeys([*later.prepended, *self.prepended])
        appended = dict.fromkeys([*self.appended, *later.appended])
        return ImportDirectories(tuple(prepended), tuple(appended))


@contextmanager
def use_import_directories(directories: ImportDirectories) -> Iterator[None]:
    """Add `directories` to `sys.path` for the duration of the block.

    On exit, only `directories` are removed. Entries that a user's module added are kept, because
    that module stays imported, and so would not add them again.
    """
    sys.path[:] = [*directories.prepended, *sys.path, *directories.appended]
    try:
        yield
    finally:
        entries = _remove_first_occurrences(sys.path, directories.prepended)
        reversed_entries = _remove_first_occurrences(reversed(entries), directories.appended)
        sys.path[:] = reversed(reversed_entries)


def use_import_directory_of(
    parameter: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorate a function whose required argument named `parameter` may be `file.py:name`.

    The file's directory is on `sys.path` for the duration of each call.
    """

    def decorate_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            reference = signature(function).bind(*args, **kwargs).arguments[parameter]
            with use_import_directories(find_import_directories([reference], Path())):
                return function(*args, **kwargs)

        return call_function

    return decorate_function


def find_import_directories(references: Iterable[str], base_directory: Path) -> ImportDirectories:
    """Return the directories of the `file.py:name` references, the last one first."""
    files = [_get_source_file(reference, base_directory) for reference in references]
    directories = dict.fromkeys(str(file.parent) for file in reversed(files) if file)
    return ImportDirectories(prepended=tuple(directories))


def resolve_import_path(reference: str, base_directory: Path) -> str:
    """Convert `file.py:name` to `module:name`, and return any other reference unchanged.

    The result is importable with the directories from `find_import_directories`. Raises InputError
    if the file does not exist, or has the name of a library.
    """
    file = _get_source_file(reference, base_directory)
    if not file:
        return reference
    if not file.is_file():
        raise InputError(f"there is no file {file}")
    imported_file = Path(getattr(sys.modules.get(file.stem), "__file__", None) or "")
    if file.stem in sys.stdlib_module_names or "site-packages" in imported_file.parts:
        raise InputError(f"{file.name} would shadow the library {file.stem}; rename it")
    # Force a new import: the cached module may be outdated, or come from another directory.
    sys.modules.pop(file.stem, None)
    importlib.invalidate_caches()
    attribute = reference.rpartition(":")[2]
    return f"{file.stem}:{attribute}"


def _get_source_file(reference: str, base_directory: Path) -> Path | None:
    filename = reference.rpartition(":")[0]
    if not filename.endswith(".py"):
        return None
    return base_directory.absolute() / Path(filename).expanduser()


def _remove_first_occurrences(entries: Iterable[str], directories: Iterable[str]) -> list[str]:
    remaining_entries = list(entries)
    for directory in directories:
        with suppress(ValueError):  # the user's code has already removed `directory`
            remaining_entries.remove(directory)
    return remaining_entries


def format_python_path() -> str:
    """Return the PYTHONPATH with which a child process finds the modules that this one does."""
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
