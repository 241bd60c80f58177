"""Resolution of a spec's dataset entry into a reader and an evaluation environment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from offsweep.core.errors import InputError, format_suggestion, prefix_errors
from offsweep.core.import_paths import use_import_directories
from offsweep.data import d4rl_ant, physics_inference
from offsweep.data.collection import policy_loader
from offsweep.data.collection.rollout import RolloutConfig
from offsweep.data.dataset import Dataset
from offsweep.data.dataset_source import DatasetReader, DatasetSource, format_origin
from offsweep.data.readers import d4rl, hdf5, minari
from offsweep.policy import Policy
from offsweep.simulation.environment import Environment
from offsweep.spec.datasets import DatasetEntry, parse_dataset_entry

Result = TypeVar("Result")

DatasetRef = str | Path | Mapping[str, Any] | DatasetEntry
"""A dataset's id or path, or a mapping with the keys of an entry under `datasets` in a spec."""


def use_dataset_import_directories(
    function: Callable[[DatasetRef], Result],
) -> Callable[[DatasetRef], Result]:
    """Decorate `function(ref)`, so that the dataset's environment is importable during a call."""

    @wraps(function)
    def call_function(ref: DatasetRef) -> Result:
        entry = ref if isinstance(ref, DatasetEntry) else parse_dataset_entry(ref, "", Path())
        with use_import_directories(entry.import_directories):
            return function(entry)

    return call_function


@use_dataset_import_directories
def load(ref: DatasetRef) -> Dataset:
    """Load a dataset as a sweep would, downloading or collecting it if necessary.

    Args:
        ref: A dataset id, a file path, or a mapping with the keys of an entry under `datasets` in a
            spec.

    Returns:
        A `Dataset` of N transitions: observations of shape (N, obs_dim), actions of shape
        (N, action_dim), and rewards, terminals and timeouts of shape (N,).

    Raises:
        InputError: If the entry is invalid, or the data is unreadable, ambiguous, or does not match
            the environment.
    """
    return resolve_source(ref).load_dataset()


def resolve_source(ref: DatasetRef) -> DatasetSource:
    """Resolve a dataset id, path or entry. Raise InputError if it is invalid."""
    entry = ref if isinstance(ref, DatasetEntry) else parse_dataset_entry(ref, "", Path())
    with prefix_errors(format_origin(entry)):
        if entry.ref is None:  # no dataset id, so the entry has `path` or `data`
            return _resolve_user_dataset(entry)
        scheme, _, name = entry.ref.partition(":") if ":" in entry.ref else ("d4rl", "", entry.ref)
        if scheme not in RESOLVERS_BY_SCHEME:
            raise InputError(
                f"{scheme} is not a dataset id scheme; "
                f"{format_suggestion(scheme, RESOLVERS_BY_SCHEME)}"
            )
        return RESOLVERS_BY_SCHEME[scheme](entry, name)


def _resolve_deterministic(entry: DatasetEntry, name: str) -> DatasetSource:
    if entry.is_set("env") or entry.is_set("action_bounds"):
        raise InputError("a det: dataset has a fixed environment; omit env and action_bounds")
    if name.startswith("d4rl:"):
        file = d4rl.get_file(name.removeprefix("d4rl:"))
        file.ensure_downloaded()
        policy, environment = hdf5.read_policy(file.path), file.environment
        policy_loader.check_policy_compatible(policy, environment)
    elif path := policy_loader.list_builtin_policies().get(name):
        policy = Policy.from_bytes(path.read_bytes())
        environment = Environment(policy_loader.read_policy_metadata(path)["env"])
    else:
        dataset_ids = [
            f"det:{policy_name}" for policy_name in policy_loader.list_builtin_policies()
        ]
        raise InputError(f"there is no such dataset; {format_suggestion(entry.ref, dataset_ids)}")
    environment = replace(environment, physics=entry.physics or environment.physics)
    rollout_config = RolloutConfig(policy, environment, entry.transitions, entry.noise)

    def read_dataset(_: int | None) -> Dataset:
        # Imported here because it is slow to import, and planning never collects.
        from offsweep.data.collection.collector import collect_with_progress_bar

        return collect_with_progress_bar(rollout_config)

    return DatasetSource(entry, environment, read_dataset, rollout_config)


def _resolve_d4rl(entry: DatasetEntry, name: str) -> DatasetSource:
    file = d4rl.get_file(name)

    def read_dataset(_: int | None) -> Dataset:
        notes = file.ensure_downloaded()
        with prefix_errors(file.path):
            dataset = hdf5.read_dataset(file.path, end_at_breaks=True)
        high = np.ones(dataset.action_dim, np.float32)
        return replace(dataset, action_bounds=(-high, high), notes=[*notes, *dataset.notes])

    environment = _select_environment(entry, lambda: file.environment)
    # D4RL's physics and zero contact forces apply even if the entry sets its own `env`.
    if environment and environment.is_gymnasium_mujoco():
        environment = replace(
            d4rl_ant.zero_contact_forces(environment), physics=entry.physics or "d4rl"
        )
    return DatasetSource(entry, environment, read_dataset)


def _resolve_minari(entry: DatasetEntry, name: str) -> DatasetSource:
    minari_dataset = minari.open_dataset(name)
    environment = _select_environment(entry, minari_dataset.build_environment)
    return DatasetSource(
        entry,
        environment,
        lambda _: minari_dataset.read_dataset(),
        minari_dataset=minari_dataset,
    )


RESOLVERS_BY_SCHEME = {
    "det": _resolve_deterministic,
    "d4rl": _resolve_d4rl,
    "minari": _resolve_minari,
}


def _resolve_user_dataset(entry: DatasetEntry) -> DatasetSource:
    from offsweep.data.tabular.file_listing import list_files  # imports Arrow

    environment = _select_environment(entry)
    is_mujoco = environment and environment.is_gymnasium_mujoco()  # raises if the id is invalid
    files = list_files(entry.path) if entry.path else []
    read_dataset = partial(_read_table, entry, files)
    if environment and is_mujoco:
        environment = _match_environment_to_dataset(entry, environment, read_dataset, files)
    return DatasetSource(entry, environment, read_dataset)


def _match_environment_to_dataset(
    entry: DatasetEntry,
    environment: Environment,
    read_dataset: DatasetReader,
    files: Sequence[Path],
) -> Environment:
    """Give a MuJoCo task the contact forces and the physics that the dataset was collected with."""
    dataset = read_dataset(environment.get_spaces().max_episode_steps)
    environment = d4rl_ant.match_contact_forces(environment, dataset)
    spaces = environment.get_spaces()
    has_same_shape = (dataset.obs_dim, dataset.action_dim) == (spaces.obs_dim, spaces.action_dim)
    if entry.physics or not has_same_shape:  # `load_dataset` reports a shape mismatch
        return environment
    path = files[0] if files else None
    return replace(environment, physics=physics_inference.infer_physics(environment, dataset, path))


def _read_table(
    entry: DatasetEntry, files: Sequence[Path], max_episode_steps: int | None
) -> Dataset:
    # Imported here because Arrow is slow to import.
    from offsweep.data.tabular import reader, tables

    if files:
        return reader.read_files(files, entry, max_episode_steps)
    return reader.read_table(tables.wrap_in_memory_data(entry.data), entry, max_episode_steps)


def _select_environment(
    entry: DatasetEntry, default: Callable[[], Environment | None] = lambda: None
) -> Environment | None:
    """Return the entry's `env`, None for `env: null`, or `default()` if `env` is omitted."""
    if entry.env:
        environment: Environment | None = Environment(**entry.env.model_dump())
    else:
        environment = None if entry.is_set("env") else default()
    if environment and entry.physics:
        return replace(environment, physics=entry.physics)
    return environment
