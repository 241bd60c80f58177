"""Observing which files a user's code reads on a worker, through Python's audit events.

Editing such a file must recompute the stage. `planning/data_files.py` stores the files' hashes.
"""

import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from offsweep.planning.data_files import hash_content, record_read
from offsweep.planning.fingerprint import SourceFingerprinter, is_built_in
from offsweep.planning.module_index import (
    LIBRARY_DIRECTORIES,
    DataFile,
    Module,
    ModuleIndex,
    resolve_parent,
)
from offsweep.planning.stage_node import StageNode
from offsweep.storage.store import Store

LISTING_EVENTS = frozenset({"os.listdir", "os.scandir"})
TRACKED_EVENTS = LISTING_EVENTS | {"open", "exec", "sqlite3.connect", "tempfile.mkdtemp"}
# A directory listing counts as a read only if the user's code makes it directly or through these.
LISTING_MODULES = frozenset({"os", "glob", "pathlib", "pkgutil"})

ReadCallback = Callable[[DataFile, str | None], None]
"""Takes a file and its content hash, which is None if the file cannot be read."""


class FileTracker:
    """Attributes each read to the user modules on the call stack.

    Reads are kept for the life of the process: a later stage reuses what a module has read at
    import, or has cached, without opening the file again.
    """

    def __init__(self) -> None:
        self._modules: dict[str, Module] = {}
        self._index = ModuleIndex()
        # (path of the reading module, file) → content hash
        self._reads: dict[tuple[Path | None, DataFile], str | None] = {}
        self._written_paths: set[Path] = set()
        self._on_read: ReadCallback | None = None
        self._lock = threading.RLock()
        self._is_handling_event = False

    @contextmanager
    def track_reads(
        self, modules: Sequence[Module], index: ModuleIndex, on_read: ReadCallback
    ) -> Iterator[None]:
        """Call `on_read` for each file that `modules` read, before or within the `with` block."""
        self._modules, self._index = {module.name: module for module in modules}, index
        self._replay_reads(on_read)
        self._on_read = on_read
        try:
            yield
        finally:
            self._on_read = None
        self._replay_reads(on_read)  # the user's code may have caught an error from `on_read`

    def _replay_reads(self, on_read: ReadCallback) -> None:
        module_paths = {module.path for module in self._modules.values()}
        for (module_path, file), content_hash in self._reads.items():
            if module_path in module_paths:
                on_read(file, content_hash)

    def is_written(self, path: Path) -> bool:
        """Whether the user's code opened `path` for writing, or it is under a `mkdtemp` result."""
        absolute_path = resolve_parent(path)
        return not self._written_paths.isdisjoint([absolute_path, *absolute_path.parents])

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in TRACKED_EVENTS or not self._on_read:
            return
        with self._lock:
            if self._is_handling_event:  # the handler itself opens files, which raises audit events
                return
            self._is_handling_event = True
            try:
                self._handle_file_event(event, arguments, sys._getframe().f_back)
            finally:
                self._is_handling_event = False

    def _handle_file_event(
        self, event: str, arguments: tuple[Any, ...], frame: FrameType | None
    ) -> None:
        if event == "exec":  # the argument is a code object
            target = getattr(arguments[0], "co_filename", None)
        else:  # `os.listdir()` without a path lists the working directory
            target = arguments[0] or "."
        if not isinstance(target, str | bytes | os.PathLike):  # such as a file descriptor
            return
        path = Path(os.fsdecode(target))
        readers = self._find_readers(event, frame)
        if not readers or not self._is_data_file(path):
            return
        # The arguments of an "open" event are (path, mode, flags).
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        if is_write or event == "tempfile.mkdtemp":
            self._written_paths.add(resolve_parent(path))
            return
        file, content_hash = self._create_data_file(path, readers), hash_content(path)
        self._reads |= {(module.path, file): content_hash for module in readers}
        assert self._on_read
        self._on_read(file, content_hash)

    def _find_readers(self, event: str, frame: FrameType | None) -> list[Module]:
        """Return the user modules on the stack.

        Return [] if the event is the import system's file access, or a directory listing by a
        library outside LISTING_MODULES.
        """
        readers = []
        while frame:
            name = str(frame.f_globals.get("__name__"))
            if name in self._modules:
                readers.append(self._modules[name])
            elif not readers:  # a library frame between the event and the user's code
                is_import = frame.f_code.co_filename == "<frozen importlib._bootstrap>"
                if is_import and event != "exec":
                    return []
                if event in LISTING_EVENTS and name.partition(".")[0] not in LISTING_MODULES:
                    return []
            frame = frame.f_back
        return readers

    def _is_data_file(self, path: Path) -> bool:
        """Whether `path` is input data: not a user module, a library or this process's output."""
        absolute_path, modules = resolve_parent(path), self._modules.values()
        # Names such as "<string>" and SQLite's ":memory:" are not files.
        if path.name.startswith(("<", ":")) or self.is_written(path):
            return False
        if any(absolute_path == module.path for module in modules):
            return False
        packages = [directory for module in modules for directory in module.package_directories]
        if any(map(absolute_path.is_relative_to, packages)):
            return True
        is_system = any(map(absolute_path.is_relative_to, _find_system_directories()))
        return not is_system and LIBRARY_DIRECTORIES.isdisjoint(absolute_path.parts)

    def _create_data_file(self, path: Path, readers: Sequence[Module]) -> DataFile:
        if not path.is_absolute():
            return DataFile(str(path))
        path = resolve_parent(path)
        for module in readers:
            package = self._index.find_module(module.name.partition(".")[0])
            if package and path.is_relative_to(package.import_root):
                return DataFile.from_package(path, package)
        return DataFile(path=str(path))


@cache
def _find_system_directories() -> list[Path]:
    """Return /proc, /sys, /dev, and the directories of the standard library and of offsweep."""
    packages = map(ModuleIndex().find_module, ["offsweep", "offsweep.algorithms"])
    directories = [path for package in packages if package for path in package.locations]
    return [*map(Path, ["/proc", "/sys", "/dev", sysconfig.get_path("stdlib")]), *directories]


@cache
def get_tracker() -> FileTracker:
    """Return the process's only tracker, installed on first use. An audit hook is permanent."""
    tracker = FileTracker()
    sys.addaudithook(tracker.handle_event)
    return tracker


@contextmanager
def track_and_verify_inputs(
    node: StageNode, store: Store, fingerprinter: SourceFingerprinter
) -> Iterator[None]:
    """Record each file that the user's code reads in the block, at the moment that it is opened.

    Raises RuntimeError if the source or a data file has changed since the stage was planned.
    """
    code = node.code
    if (
        code.import_paths
        and fingerprinter.compute_fingerprint(code.import_paths) != code.fingerprint
    ):
        raise _create_edit_error(code.stage_id)
    if all(map(is_built_in, code.import_paths)) and not code.referenced_files:
        yield
        return

    # The stage key already has the hash of each file in the environment's kwargs. These files are
    # matched by name and hash, because a cluster reads an uploaded copy at another path.
    argument_hashes = node.settings["files"] if "simulator" in node.settings else {}
    environment_files = {
        (Path(node.settings["environment"]["kwargs"][name]).name, content_hash)
        for name, content_hash in argument_hashes.items()
    }

    @cache
    def check_read(file: DataFile, content_hash: str | None) -> None:
        is_environment_file = (Path(file.path).name, content_hash) in environment_files
        if not (is_environment_file or record_read(store, code.content_hash, file, content_hash)):
            raise _create_edit_error(file.path)

    tracker, index = get_tracker(), fingerprinter.index
    with tracker.track_reads(fingerprinter.find_user_modules(code.import_paths), index, check_read):
        yield
    for file, planned_hash in code.referenced_files.items():
        path = file.resolve_path(index)
        if hash_content(path) not in (planned_hash, None) and not tracker.is_written(path):
            raise _create_edit_error(file.path)


def _create_edit_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} was edited after the sweep was planned; rerun the same offsweep command to plan "
        "with the edited version"
    )
