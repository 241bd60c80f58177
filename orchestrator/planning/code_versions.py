"""The code version in a stage's key, which changes whenever the stage's result could.

`registry.json` holds the fingerprint (source hash) of each built-in stage. While the source matches
it, the stage is keyed by its version number alone. `make seal` updates the fingerprints, so a
refactoring does not change stage keys. A user's stage is keyed by its source, its data files and
`LIBRARY_VERSION`.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from offsweep.planning.data_files import compare_with_record, hash_content, summarise_hashes
from offsweep.planning.file_references import find_referenced_files, find_setting_strings
from offsweep.planning.fingerprint import SourceFingerprinter, is_built_in
from offsweep.planning.module_index import DataFile
from offsweep.planning.registry import (
    get_entry_point,
    get_stage_id,
    load_pinned_hashes,
    load_registry,
)
from offsweep.planning.stage_ids import STAGES
from offsweep.planning.stage_node import CodeVersion, StageKind, hash_json
from offsweep.storage.store import Store

LIBRARY = "offsweep.algorithms"
"""The package that users' learners build on. `registry.json` fingerprints it like a stage."""
LIBRARY_VERSION = 1
"""Increment it whenever a change to offsweep can change the results of a user's learner."""

RUNNER_IMPORT_PATHS: Mapping[StageKind, Sequence[str]] = {
    "collect": ["offsweep.runners.dataset:run_collection"],
    "train": ["offsweep.runners.training:run_training"],
    "evaluate": ["offsweep.runners.evaluation:run_evaluation"],
    "measure": [],
}
"""The code that runs each kind of stage: its loop, its compilation and its output files."""


def get_built_in_import_paths(stage_id: str, kind: StageKind) -> list[str]:
    """Return the import paths to fingerprint. `stage_id` is a built-in stage's, or `LIBRARY`."""
    if stage_id != LIBRARY:
        return [get_entry_point(stage_id), *RUNNER_IMPORT_PATHS[kind]]
    modules = pkgutil.iter_modules(pkgutil.resolve_name(LIBRARY).__path__)
    return [*(f"{LIBRARY}.{module.name}:*" for module in modules), *RUNNER_IMPORT_PATHS[kind]]


class CodeResolver:
    """Computes each stage's `CodeVersion`. `store` records the files that user code has read."""

    def __init__(self, store: Store | None) -> None:
        self._store, self._fingerprinter = store, SourceFingerprinter()
        self._resolve_cached = cache(self._resolve_code_version)
        self.data_files: set[DataFile] = set()
        """The data files of every stage resolved so far."""

    def resolve_learner_version(
        self, entry_point_or_id: str, version: int, settings: Mapping[str, Any]
    ) -> CodeVersion:
        """Return the code version of a training stage that an algorithm declares."""
        stage_id = get_stage_id(entry_point_or_id)
        strings = frozenset([] if is_built_in(stage_id) else find_setting_strings(settings))
        return self._resolve_cached(stage_id, "train", version, strings)

    def resolve_stage_version(
        self,
        stage_id: str,
        settings: Mapping[str, Any],
        environment_import_paths: Sequence[str] = (),
        learner_version: CodeVersion | None = None,
    ) -> CodeVersion:
        """Return the code version of a stage in `STAGES`.

        The version also depends on the user's environment that the stage runs, if any.
        `learner_version` is the code version of the learner that the stage retrains or measures.
        """
        kwargs = settings.get("environment", {}).get("kwargs", {})
        already_hashed_files = frozenset(kwargs[name] for name in settings.get("files", []))
        strings = frozenset(find_setting_strings(kwargs))
        return self._resolve_cached(
            stage_id,
            *STAGES[stage_id],
            strings,
            already_hashed_files,
            tuple(environment_import_paths),
            learner_version,
        )

    def _resolve_code_version(
        self,
        stage_id: str,
        kind: StageKind,
        version: int,
        setting_strings: frozenset[str],
        already_hashed_files: frozenset[str] = frozenset(),
        environment_import_paths: tuple[str, ...] = (),
        learner_version: CodeVersion | None = None,
    ) -> CodeVersion:
        """Compute a `CodeVersion`, without caching.

        `setting_strings` are the strings in the stage's settings, any of which may name a data
        file. `already_hashed_files` are the files whose hashes are already in `settings["files"]`.
        """
        fingerprinter, index = self._fingerprinter, self._fingerprinter.index
        built_in_id = stage_id if is_built_in(stage_id) else LIBRARY
        built_in_import_paths = get_built_in_import_paths(built_in_id, kind)
        user_import_paths = [
            path for path in (stage_id, *environment_import_paths) if not is_built_in(path)
        ]
        import_paths = (
            *built_in_import_paths,
            *user_import_paths,
            *(learner_version.import_paths if learner_version else []),
        )

        already_hashed_paths = {Path(name).resolve() for name in already_hashed_files}
        modules = fingerprinter.find_user_modules(user_import_paths)
        referenced_files = {
            file: hash_content(file.resolve_path(index))
            for file in find_referenced_files(modules, setting_strings, index)
            if file.resolve_path(index).resolve() not in already_hashed_paths
        }
        self.data_files.update(referenced_files)

        # The dependencies that the stage's version number does not cover.
        dependencies: list[object] = [*summarise_hashes(referenced_files)]
        built_in_fingerprint = fingerprinter.compute_fingerprint(built_in_import_paths)
        registry_entry = load_registry().get(built_in_id)
        if not registry_entry or built_in_fingerprint != registry_entry.fingerprint:
            dependencies.append(built_in_fingerprint)
        if user_import_paths:
            dependencies.append(fingerprinter.compute_fingerprint(user_import_paths))
        if built_in_id == LIBRARY:
            dependencies.append(LIBRARY_VERSION)
        if learner_version:
            dependencies.append(f"{learner_version.stage_id} {learner_version}")
            referenced_files |= learner_version.referenced_files

        content_hash = _hash_dependencies(f"{stage_id} v{version}", dependencies)
        if not all(map(is_built_in, import_paths)):
            content_hash = self._rehash_if_files_changed(content_hash)
        fingerprint = fingerprinter.compute_fingerprint(import_paths)
        return CodeVersion(
            stage_id, version, content_hash, import_paths, fingerprint, referenced_files
        )

    def _rehash_if_files_changed(self, content_hash: str) -> str:
        """Return `content_hash`, or a hash derived from it if the code's data files have changed.

        The store maps each hash to the files that the code read at run time, and their checksums.
        content_hash = hash(content_hash, current checksums of the changed files) is repeated until
        every file that the store lists under the result is unchanged.
        """
        while self._store:
            files, changed = compare_with_record(
                self._store, content_hash, self._fingerprinter.index
            )
            self.data_files.update(files)
            if not changed:
                break
            content_hash = hash_json([content_hash, summarise_hashes(changed)])[:16]
        return content_hash


def _hash_dependencies(versioned_stage_id: str, dependencies: Sequence[object]) -> str:
    """Hash `dependencies` ("" if empty). A pinned hash takes precedence, to keep released keys."""
    pinned = load_pinned_hashes().get(" ".join(map(str, [versioned_stage_id, *dependencies])))
    return pinned or (hash_json(dependencies)[:16] if dependencies else "")
