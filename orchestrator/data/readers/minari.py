"""Minari datasets, read through the `minari` library."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np

from offsweep.core.errors import InputError, create_missing_extra_error, prefix_errors
from offsweep.core.observations import ObservationLayout, flatten_observation, list_component_names
from offsweep.core.reference_scores import ReferenceReturns
from offsweep.data import field_validation
from offsweep.data.dataset import Dataset
from offsweep.data.transitions import RowArrays, assemble_dataset
from offsweep.simulation import robotics
from offsweep.simulation.environment import Environment, check_not_mujoco_py
from offsweep.simulation.spaces import describe_observation_space, require_flat_box

RECORDING_WRAPPERS = {
    "gymnasium": {"RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"},
    "minari": {"DataCollector", "DataCollectorV0"},
    "stable_baselines3": {"Monitor"},
}
"""Package → its wrappers that change no observation, action or reward."""


@dataclass(frozen=True)
class MinariDatasetHandle:
    """A dataset's metadata. Its episodes are downloaded only when they are read."""

    id: str
    metadata: dict[str, Any]

    @property
    def reference_returns(self) -> ReferenceReturns | None:
        low, high = self.metadata.get("ref_min_score"), self.metadata.get("ref_max_score")
        return (
            ReferenceReturns(low, high)
            if low is not None and high is not None and low < high
            else None
        )

    @property
    def has_separate_evaluation_task(self) -> bool:
        """Whether the evaluation environment differs from the one in which it was collected."""
        collection_spec = json.loads(self.metadata.get("env_spec") or "null")
        return bool(collection_spec) and collection_spec != self._get_evaluation_spec()

    def is_reference_for(self, environment: Environment) -> bool:
        """Whether `reference_returns` applies to `environment`: it must match any stored spec."""
        stored_spec, registered_spec = self._get_evaluation_spec(), environment.get_spec()
        if not stored_spec:
            return True
        max_episode_steps = environment.max_episode_steps or registered_spec.max_episode_steps
        stored_kwargs = {**registered_spec.kwargs, **stored_spec["kwargs"], "render_mode": None}
        kwargs = {**registered_spec.kwargs, **environment.kwargs, "render_mode": None}
        return (
            registered_spec.id == stored_spec["id"]
            and max_episode_steps == stored_spec["max_episode_steps"]
            and all(stored_kwargs.get(key) == value for key, value in kwargs.items())
        )

    def build_environment(self) -> Environment | None:
        spec = self._get_evaluation_spec()
        return _build_environment(spec) if spec else None

    def check_spaces(self) -> None:
        """Raise InputError if the metadata shows unsupported spaces, or too many steps."""
        from minari.serialization import deserialize_space

        if {"observation_space", "action_space"} <= self.metadata.keys():
            with _convert_read_errors():
                obs_space = deserialize_space(self.metadata["observation_space"])
                action_space = deserialize_space(self.metadata["action_space"])
            _check_spaces(obs_space, action_space, self.metadata.get("total_steps", 0))
        elif self.metadata.get("env_spec"):
            # Minari will instantiate the environment to get its spaces, so first check that the
            # stored spec names only accepted entry points.
            _build_environment(json.loads(self.metadata["env_spec"])).get_spaces()

    def read_dataset(self) -> Dataset:
        import minari

        if not _get_data_directory(self.id).exists():
            _download_dataset(self.id)
        with _convert_read_errors():
            minari_dataset = minari.load_dataset(self.id)
            action_space = minari_dataset.action_space
            layout = _check_spaces(
                minari_dataset.observation_space, action_space, minari_dataset.total_steps
            )
            episodes, successes = [], []
            for episode in minari_dataset:
                episodes.append(_convert_episode(episode, layout))
                flags = (episode.infos or {}).get("success")
                successes.append(np.nan if flags is None else float(np.any(flags)))
        if not episodes:
            raise InputError("the dataset has no episodes")
        dataset = assemble_dataset(RowArrays(*map(np.concatenate, zip(*episodes, strict=True))))
        bounds = action_space.low.astype("f4"), action_space.high.astype("f4")
        return replace(
            dataset,
            action_bounds=bounds if action_space.is_bounded() else None,
            observation_layout=layout,
            observation_names=list_component_names(layout),
            success_rate=None if np.isnan(successes).any() else float(np.mean(successes)),
        )

    def _get_evaluation_spec(self) -> dict[str, Any] | None:
        spec_json = self.metadata.get("eval_env_spec") or self.metadata.get("env_spec")
        return json.loads(spec_json) if spec_json else None


def open_dataset(dataset_id: str) -> MinariDatasetHandle:
    """Read a dataset's metadata, from the disk or else from Minari's server, and check it."""
    if not find_spec("minari"):
        raise create_missing_extra_error("minari", "minari")
    import minari
    from minari.dataset.minari_storage import MinariStorage

    with _convert_download_errors():
        data_directory = _get_data_directory(dataset_id)
        metadata = None
        if not data_directory.exists():
            metadata = minari.list_remote_datasets(prefix=dataset_id).get(dataset_id)
            if not metadata:
                _download_dataset(dataset_id)  # its error names the versions that exist
        handle = MinariDatasetHandle(
            dataset_id, metadata or MinariStorage.read_raw_metadata(data_directory)
        )
    handle.check_spaces()
    return handle


def _get_data_directory(dataset_id: str) -> Any:
    from minari.storage import get_dataset_path

    return get_dataset_path(dataset_id) / "data"


def _download_dataset(dataset_id: str) -> None:
    import minari

    with _convert_download_errors(), redirect_stdout(sys.stderr):  # Minari prints its progress
        minari.download_dataset(dataset_id)


@contextmanager
def _convert_download_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each remote backend raises different exception types
        raise InputError(f"Minari can neither open nor download the dataset: {error}") from None


@contextmanager
def _convert_read_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, ImportError, NotImplementedError) as error:
        raise InputError(f"Minari cannot read the dataset: {error}") from None


def _check_spaces(
    obs_space: gym.Space[Any], action_space: gym.Space[Any], step_count: int
) -> ObservationLayout:
    obs_dim, layout = describe_observation_space(obs_space, "the observation")
    [action_dim] = require_flat_box(action_space, "the action").shape
    # Each step has two observations and an action, in float32.
    field_validation.check_size(step_count * 4 * (2 * obs_dim + action_dim))
    return layout


def _build_environment(spec: dict[str, Any]) -> Environment:
    """Build an `Environment` from a stored Gymnasium spec.

    A stored spec can name any callable, so only registered entry points and Gymnasium's wrappers
    are accepted.
    """
    check_not_mujoco_py(spec["id"])
    if spec["entry_point"].startswith(f"{robotics.PACKAGE}."):
        robotics.register_environments()
    registered_spec = gym.registry.get(spec["id"])
    wrappers = [
        (wrapper["entry_point"], wrapper["kwargs"])
        for wrapper in spec.get("additional_wrappers", [])
        if not _is_recording_wrapper(wrapper["entry_point"])
    ]
    if not registered_spec or registered_spec.entry_point != spec["entry_point"]:
        raise InputError(
            f"the dataset's environment, {spec['id']} from {spec['entry_point']}, "
            "is not registered; set env to module:id, or to null to train without one"
        )
    for entry_point, kwargs in wrappers:
        module, _, name = entry_point.partition(":")
        wrapper_class = getattr(gym.wrappers, name, None)
        if kwargs is None or getattr(wrapper_class, "__module__", "") != module:
            raise InputError(
                f"the environment wrapper {entry_point} cannot be rebuilt; "
                "set env explicitly, or to null to train without one"
            )
    kwargs = {
        key: value
        for key, value in spec["kwargs"].items()
        if value != registered_spec.kwargs.get(key)
    }
    kwargs.pop("render_mode", None)
    max_episode_steps = spec["max_episode_steps"] and int(spec["max_episode_steps"])  # may be 1e6
    return Environment(spec["id"], kwargs, max_episode_steps, wrappers)


def _is_recording_wrapper(entry_point: str) -> bool:
    module, _, name = entry_point.partition(":")
    return name in RECORDING_WRAPPERS.get(module.partition(".")[0], ())


def _convert_episode(episode: Any, layout: ObservationLayout) -> tuple[Any, ...]:
    """Return one episode's arrays, in the field order of `RowArrays`.

    An episode of T steps has T + 1 observations or, in some files, only T.
    """
    with prefix_errors(f"episode {episode.id}"):
        observations = field_validation.validate_matrix(
            "observations", flatten_observation(episode.observations, layout)
        )
        arrays = {
            "actions": field_validation.validate_matrix("actions", episode.actions),
            "rewards": field_validation.validate_vector("rewards", episode.rewards),
            "terminations": field_validation.validate_flags("terminations", episode.terminations),
            "truncations": field_validation.validate_flags("truncations", episode.truncations),
        }
        actions, rewards, terminals, truncations = arrays.values()
        has_final_observation = len(observations) == len(actions) + 1
        lengths = {name: len(values) for name, values in arrays.items()}
        field_validation.check_lengths(
            lengths | {"observations": len(observations) - has_final_observation}
        )
    is_last = np.arange(len(actions)) == len(actions) - 1
    if not has_final_observation:  # pad with a placeholder, which `has_next` marks as invalid
        observations = np.concatenate([observations, observations[-1:]])
    return (
        observations[:-1],
        actions,
        rewards,
        terminals,
        truncations | is_last,  # ends
        observations[1:],  # next_observations
        ~is_last | has_final_observation,  # has_next
    )
