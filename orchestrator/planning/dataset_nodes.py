"""Planning the dataset stage, which is the root of each run's stage graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from offsweep.core.atomic_files import compute_file_sha256
from offsweep.core.errors import InputError
from offsweep.data.collection.rollout import RolloutConfig
from offsweep.data.dataset import Dataset, hash_arrays
from offsweep.data.dataset_source import DatasetSource
from offsweep.data.quality.action_bounds import describe_bound_violations
from offsweep.data.sources import resolve_source
from offsweep.planning.code_versions import CodeResolver
from offsweep.planning.stage_ids import COLLECTION, IMPORT
from offsweep.planning.stage_node import (
    CodeVersion,
    CollectionDetails,
    Dimensions,
    ImportDetails,
    StageNode,
    hash_json,
)
from offsweep.simulation import robotics
from offsweep.simulation.environment import Environment
from offsweep.spec.datasets import DatasetEntry
from offsweep.storage.manifest import DatasetRecord

SECONDS_PER_TRANSITION = 1.5e-4  # to estimate a collection stage's duration
MAX_FILE_ARGUMENT_LENGTH = 255  # a longer string in env.kwargs is not treated as a path


@dataclass(frozen=True)
class PlannedDataset:
    node: StageNode
    record: DatasetRecord
    dimensions: Dimensions
    has_log_probs: bool
    simulator_settings: Mapping[str, Any]
    """Has `environment`, `simulator` (library versions) and `files` (argument name → SHA-256).

    Empty if the dataset has no environment.
    """
    environment_import_paths: Sequence[str]
    """The import paths of the source of a user-defined environment."""

    @property
    def name(self) -> str:
        return self.record.name

    def with_node(self, node: StageNode) -> Self:
        return replace(self, node=node)


def plan_dataset(entry: DatasetEntry, resolver: CodeResolver) -> PlannedDataset:
    """Plan the stage that collects or imports `entry`. A dataset to import is read to hash it."""
    source = resolve_source(entry)
    dataset = None
    if source.rollout_config:
        node = _create_collection_node(source.rollout_config, entry.name, resolver)
        policy = source.rollout_config.policy
        dimensions = Dimensions(policy.obs_dim, policy.action_dim)
        has_log_probs = source.rollout_config.noise > 0
    else:
        dataset = source.load_dataset()
        node = _create_import_node(source, dataset)
        dimensions = Dimensions(dataset.obs_dim, dataset.action_dim)
        has_log_probs = dataset.log_probs is not None
    environment = source.evaluation_environment
    record = DatasetRecord(
        name=entry.name,
        group=entry.group,
        key=node.key,
        environment=environment.title if environment else None,
        reference=source.reference_returns,
        reference_source=source.reference_source,
        observation_columns=[] if dataset is None else list(dataset.observation_names),
        action_columns=[] if dataset is None else list(dataset.action_names),
        observation_layout=() if dataset is None else dataset.observation_layout,
        history=entry.history,
        success_rate=None if dataset is None else dataset.success_rate,
        incomparable_return_reason=source.incomparable_return_reason,
        notes=[] if dataset is None else list(dataset.notes),
    )
    simulator_settings = _build_simulator_settings(environment) if environment else {}
    environment_import_paths = find_environment_import_paths(environment) if environment else []
    return PlannedDataset(
        node, record, dimensions, has_log_probs, simulator_settings, environment_import_paths
    )


def _create_collection_node(
    rollout_config: RolloutConfig, dataset_name: str, resolver: CodeResolver
) -> StageNode:
    """The stage's key depends on `rollout_config`, since the data does not exist yet."""
    policy = rollout_config.policy
    settings = {
        "policy": hash_arrays([*policy.params, *vars(policy.normalizer).values()]),
        "environment": rollout_config.environment.to_settings(),
        "transitions": rollout_config.transitions,
        "noise": rollout_config.noise,
    }
    if policy.architecture:
        settings["architecture"] = hash_json(policy.architecture)
    return StageNode(
        kind="collect",
        name="collection",
        code=resolver.resolve_stage_version(COLLECTION, settings),
        settings=settings,
        seed=rollout_config.seed,
        title=f"collection of {dataset_name}",
        estimated_seconds=rollout_config.transitions * SECONDS_PER_TRANSITION,
        details=CollectionDetails(rollout_config),
    )


def _create_import_node(source: DatasetSource, dataset: Dataset) -> StageNode:
    """The stage's key depends on the data's content, not on the file format or the reader."""
    if not dataset.action_bounds:
        raise InputError(
            f"{source.origin}: the action bounds are unknown; "
            "give its env or, without one, action_bounds: [low, high]"
        )
    if bounds_error := describe_bound_violations(dataset):
        raise InputError(f"{source.origin}: {bounds_error}")
    return StageNode(
        kind="import",
        name="import",
        code=CodeVersion(IMPORT, version=1),
        settings={"content": dataset.content_hash()},
        title=f"import of {source.entry.name}",
        details=ImportDetails(source),  # read again by the runner, so that a plan holds no data
    )


def _build_simulator_settings(environment: Environment) -> dict[str, Any]:
    candidate_paths = {
        name: Path(value)
        for name, value in environment.kwargs.items()
        if isinstance(value, str) and len(value) <= MAX_FILE_ARGUMENT_LENGTH
    }
    packages = ["gymnasium", "mujoco"]
    if _is_robotics_library(environment):
        packages.append("gymnasium-robotics")
    return {
        "environment": environment.to_settings(),
        "simulator": {package: version(package) for package in packages},
        # An edit to a file argument, such as a MuJoCo model, must change the key.
        "files": {
            name: compute_file_sha256(path)
            for name, path in candidate_paths.items()
            if path.is_file()
        },
    }


def _is_robotics_library(environment: Environment) -> bool:
    """Whether Gymnasium-Robotics' version keys it. With `module:id`, the source is hashed."""
    is_plain_id = robotics.is_robotics_id(environment.id) and ":" not in environment.id
    return is_plain_id and robotics.is_robotics_spec(environment.get_spec())


def find_environment_import_paths(environment: Environment) -> list[str]:
    """Return the import paths of the user's source that defines `environment`.

    Raises InputError if it is user-defined and its id has no `module:` prefix, since a worker then
    could not register it.
    """
    entry_point = environment.get_spec().entry_point
    module_name = environment.id.rpartition(":")[0]
    if not isinstance(entry_point, str):
        entry_point = f"{entry_point.__module__}:{getattr(entry_point, '__qualname__', '*')}"
    is_library = entry_point.startswith("gymnasium.") or _is_robotics_library(environment)
    import_paths = [] if is_library else [entry_point]
    if import_paths and not module_name:
        raise InputError(
            f"{environment.id} is registered only in this process; "
            f"give it as module:{environment.id}, with the module that registers it"
        )
    # The registering module is hashed too, since it may set the arguments and the time limit.
    return [*import_paths, f"{module_name}:*"] if module_name else []
