"""A deterministic policy on NumPy arrays, and its file format.

A ReLU MLP is written in format 1, and runs without torch. Any other network is written in format 2,
which adds its architecture. A policy with a `DeviationLimit` is written in format 3.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from offsweep.core import observations
from offsweep.core.observations import ObservationField, ObservationLayout

if TYPE_CHECKING:
    from offsweep.algorithms.networks import Params

Array = NDArray[np.float32]
Observation = NDArray[np.floating] | Mapping[str, Any]
"""An array of shape (..., obs_dim), or the Dict from which the policy flattens one."""

PARAM_PREFIXES_BY_FORMAT = {1: "actor.", 2: "network.", 3: "limited."}
"""The prefixes differ, so that the reader of one format fails on a later one, and cannot misread
it."""


@dataclass(frozen=True)
class Normalizer:
    """Standardises observations, and rescales actions from their bounds to [−1, 1] and back.

    The field names are the tensor keys of a policy file, so renaming one changes the format.
    """

    obs_mean: Array
    obs_scale: Array
    action_low: Array
    action_high: Array

    @classmethod
    def from_action_bounds(cls, obs_dim: int, action_low: Array, action_high: Array) -> Self:
        """Return a normaliser that scales actions and leaves observations unchanged."""
        return cls(
            np.zeros(obs_dim, np.float32), np.ones(obs_dim, np.float32), action_low, action_high
        )

    def normalize_observation(self, obs: NDArray[np.floating]) -> Array:
        """Return (obs − obs_mean) / obs_scale, as float32."""
        normalized = obs.astype(np.float32, copy=False) - self.obs_mean
        normalized /= self.obs_scale
        return normalized

    def normalize_action(self, action: Array) -> Array:
        """Map `action` from [action_low, action_high] to [−1, 1]."""
        midpoint, half_range = self._get_midpoint_and_half_range()
        return (action - midpoint) / half_range

    def denormalize_action(self, action: Array) -> Array:
        """Map `action` from [−1, 1] to [action_low, action_high], and clip it to those bounds."""
        midpoint, half_range = self._get_midpoint_and_half_range()
        unclipped = midpoint + half_range * action
        return np.minimum(np.maximum(unclipped, self.action_low), self.action_high)

    def _get_midpoint_and_half_range(self) -> tuple[Array, Array]:
        return (self.action_high + self.action_low) / 2, (self.action_high - self.action_low) / 2


@dataclass(frozen=True)
class DeviationLimit:
    """Keeps each action component within `max_deviation` of a BC policy's."""

    bc_policy: "Policy"
    max_deviation: Array
    """Shape (action_dim,), for actions scaled to [−1, 1]."""


@dataclass(frozen=True)
class Policy:
    """An actor network, with its observation normaliser and action bounds."""

    params: Sequence[Array]
    """For a ReLU MLP, [weight_0, bias_0, ...], where a weight has shape (input_dim, output_dim)."""
    normalizer: Normalizer
    pre_tanh_limit: float = np.inf
    """A ReLU MLP's output is clipped to plus or minus this value before the tanh."""
    architecture: str | None = None
    """The result of `networks.serialize_architecture`, or None for a ReLU MLP."""
    obs_range: tuple[Array, Array] | None = None
    """The dataset's lowest and highest raw observations. Only an exported policy has it."""
    deviation_limit: DeviationLimit | None = None
    observation_layout: ObservationLayout = ()
    history: int = 1
    """These two are the dataset's, and only an exported policy has them."""

    @property
    def obs_dim(self) -> int:
        return len(self.normalizer.obs_mean if self.architecture else self.params[0])

    @property
    def step_obs_dim(self) -> int:
        """The size of one step's observation. `obs_dim` is that of the whole history."""
        return observations.get_step_obs_dim(self.obs_dim, self.action_dim, self.history)

    @property
    def action_dim(self) -> int:
        return len(self.normalizer.action_low if self.architecture else self.params[-1])

    @cached_property
    def network(self) -> "Params":
        """The actor as torch tensors, for `networks.act`. Reading it imports torch."""
        import torch

        from offsweep.algorithms.networks import RELU_MLP, Network, parse_architecture

        architecture = parse_architecture(self.architecture) if self.architecture else RELU_MLP
        return Network(map(torch.tensor, self.params), architecture)

    def __call__(self, obs: Observation) -> Array:
        """Compute the deterministic action for each observation.

        Args:
            obs: Raw (unnormalised) observations, of shape (..., obs_dim), or a Dict observation.
                A policy with a `history` takes the stacked history; see `start_episode`.

        Returns:
            float32 actions within the action bounds, of shape (..., action_dim).

        Raises:
            ValueError: If the last axis of `obs` does not broadcast to obs_dim.
        """
        normalized_action = self.compute_normalized_action(self._convert_to_input(obs))
        return self.normalizer.denormalize_action(normalized_action)

    def start_episode(self) -> "EpisodeController":
        """Return a callable that takes each step's observation, and stacks the `history` itself."""
        return EpisodeController(self)

    def _convert_to_input(self, obs: Observation) -> Array:
        inputs = observations.flatten_observation(obs, self.observation_layout)
        if self.history > 1 and inputs.shape[-1:] != (self.obs_dim,):
            raise ValueError(
                f"the policy has history={self.history}, so its input has {self.obs_dim} "
                f"components, not the shape {inputs.shape}; to pass one observation at a time, "
                "call the result of policy.start_episode()"
            )
        return inputs

    def is_out_of_range(self, obs: Observation) -> NDArray[np.bool_]:
        """Flag each observation that has a component outside the dataset's range, or not finite.

        Args:
            obs: Raw observations, of shape (..., obs_dim).

        Returns:
            Booleans, of shape (...).

        Raises:
            ValueError: If the policy's file has no observation range.
        """
        if not self.obs_range:
            raise ValueError("the policy has no observation range; export it again to add one")
        low, high = self.obs_range
        inputs = self._convert_to_input(obs)
        return np.asarray(~((low <= inputs) & (inputs <= high)).all(-1))

    def compute_normalized_action(self, obs: NDArray[np.floating]) -> Array:
        """Map raw observations (..., obs_dim) to actions (..., action_dim) in [−1, 1]."""
        action = self._compute_unlimited_action(obs)
        if limit := self.deviation_limit:
            bc_action = limit.bc_policy.compute_normalized_action(obs)
            return action.clip(bc_action - limit.max_deviation, bc_action + limit.max_deviation)
        return action

    def _compute_unlimited_action(self, obs: NDArray[np.floating]) -> Array:
        activations = self.normalizer.normalize_observation(obs)
        if self.architecture:
            return self._apply_network(activations)
        for weight_index in range(0, len(self.params), 2):
            if weight_index > 0:
                np.maximum(activations, 0, out=activations)
            activations = activations @ self.params[weight_index]
            activations += self.params[weight_index + 1]
        if self.pre_tanh_limit != np.inf:
            activations = activations.clip(-self.pre_tanh_limit, self.pre_tanh_limit)
        return np.tanh(activations)

    def _apply_network(self, normalized_obs: Array) -> Array:
        import torch

        from offsweep.algorithms.networks import act

        actions = act(self.network, torch.from_numpy(normalized_obs).reshape(-1, self.obs_dim))
        return actions.reshape(*normalized_obs.shape[:-1], self.action_dim).numpy()

    def to_bytes(self, metadata: Mapping[str, Any] | None = None) -> bytes:
        """Serialise the policy as a safetensors file, with `metadata` as JSON in its header."""
        version = 3 if self.deviation_limit else 2 if self.architecture else 1
        prefix = PARAM_PREFIXES_BY_FORMAT[version]
        tensors: dict[str, NDArray[Any]] = {
            f"{prefix}{index}": param for index, param in enumerate(self.params)
        }
        tensors |= vars(self.normalizer)
        if self.architecture:  # as UTF-8 bytes
            tensors["architecture"] = np.frombuffer(self.architecture.encode(), np.uint8)
        else:
            tensors["clip"] = np.array([self.pre_tanh_limit], np.float32)
        if self.obs_range:
            tensors["obs_low"], tensors["obs_high"] = self.obs_range
        if limit := self.deviation_limit:
            tensors["bc_policy"] = np.frombuffer(limit.bc_policy.to_bytes(), np.uint8)
            tensors["max_deviation"] = limit.max_deviation
        if self.observation_layout or self.history > 1:
            inputs = {"layout": self.observation_layout, "history": self.history}
            tensors["inputs"] = np.frombuffer(json.dumps(inputs).encode(), np.uint8)
        header = json.dumps({"format": version, **(metadata or {})})
        contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        return safetensors.numpy.save(contiguous, {"offsweep": header})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Load a policy.

        Args:
            data: The contents of a `.safetensors` policy file that offsweep wrote.

        Returns:
            The policy, with its observation normaliser and action bounds.

        Raises:
            safetensors.SafetensorError: If `data` is not a safetensors file.
            KeyError: If the file lacks one of a policy's tensors.
        """
        tensors = safetensors.numpy.load(data)
        version = 3 if "bc_policy" in tensors else 2 if "architecture" in tensors else 1
        prefix = PARAM_PREFIXES_BY_FORMAT[version]
        param_count = sum(name.startswith(prefix) for name in tensors)
        params = [tensors[f"{prefix}{index}"] for index in range(param_count)]
        normalizer = Normalizer(*(tensors[name] for name in Normalizer.__dataclass_fields__))
        optional_fields: dict[str, Any] = {}
        if "architecture" in tensors:
            optional_fields["architecture"] = tensors["architecture"].tobytes().decode()
        else:
            optional_fields["pre_tanh_limit"] = tensors["clip"].item()
        if "obs_low" in tensors:
            optional_fields["obs_range"] = tensors["obs_low"], tensors["obs_high"]
        if "inputs" in tensors:
            inputs = json.loads(tensors["inputs"].tobytes())
            optional_fields["history"] = inputs["history"]
            optional_fields["observation_layout"] = tuple(
                ObservationField(tuple(keys), tuple(shape)) for keys, shape in inputs["layout"]
            )
        if version == 3:
            bc_policy = cls.from_bytes(tensors["bc_policy"].tobytes())
            optional_fields["deviation_limit"] = DeviationLimit(bc_policy, tensors["max_deviation"])
        return cls(params, normalizer, **optional_fields)


class EpisodeController:
    """Runs a policy for one episode, or for a batch of episodes that start together."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._action: Array | None = None
        self.history: Array | None = None
        """The policy's input on the latest step, which `Policy.is_out_of_range` takes."""

    def __call__(self, obs: Observation, previous_action: Array | None = None) -> Array:
        """Return the action for this step's raw observation.

        `previous_action` is the action that was applied on the previous step, if it was not the
        one that this controller returned.
        """
        policy, normalizer = self._policy, self._policy.normalizer
        flat_obs = observations.flatten_observation(obs, policy.observation_layout)
        if self.history is None or self._action is None or policy.history == 1:
            padding = observations.get_padding_action(normalizer.action_low, normalizer.action_high)
            self.history = observations.start_history(flat_obs, padding, policy.history)
        else:
            action = self._action if previous_action is None else np.asarray(previous_action)
            self.history = observations.advance_history(self.history, action, flat_obs)
        self._action = policy(self.history)
        return self._action.copy()
