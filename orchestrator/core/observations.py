"""How an environment's observations become a policy's input vector.

A Dict observation is flattened, and a history of observations is stacked. The dataset, the
simulator and an exported policy all use these definitions, so that they agree.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


class ObservationField(NamedTuple):
    """One Box of a Dict observation."""

    keys: tuple[str, ...]
    """The keys that lead to it, outermost first."""
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return "/".join(self.keys)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def select_value(self, obs: Mapping[str, Any]) -> Any:
        return reduce(getitem, self.keys, obs)


ObservationLayout = tuple[ObservationField, ...]
"""The fields of a Dict observation, sorted by their keys. It is empty for a Box observation."""


def flatten_observation(obs: Any, layout: ObservationLayout) -> Array:
    """Return `obs`, which may have leading batch axes, with shape (..., obs_dim)."""
    if not isinstance(obs, Mapping):
        return np.asarray(obs, np.float32)
    if not layout:
        raise ValueError("the observation is a Dict, but an array is expected")
    blocks = []
    for field in layout:
        value = np.asarray(field.select_value(obs), np.float32)
        batch_shape = value.shape[: value.ndim - len(field.shape)]
        blocks.append(value.reshape(*batch_shape, field.size))
    return np.concatenate(blocks, axis=-1)


def list_default_names(vector_name: str, size: int) -> list[str]:
    """Return the names of a vector's components: `actions[0]`, `actions[1]` and so on."""
    return [f"{vector_name}[{index}]" for index in range(size)]


def list_component_names(layout: ObservationLayout) -> list[str]:
    return [name for field in layout for name in list_default_names(field.name, field.size)]


def start_history(obs: Array, padding_action: Array, length: int) -> Array:
    """Return the history at an episode's first step, where `obs` stands for every earlier one.

    A history of `length` K is (s[t−K+1], a[t−K+1], …, s[t−1], a[t−1], s[t]) along the last axis.
    """
    action = np.broadcast_to(padding_action, (*obs.shape[:-1], len(padding_action)))
    return np.concatenate([*[obs, action] * (length - 1), obs], axis=-1, dtype=np.float32)


def advance_history(history: Array, action: Array, next_obs: Array) -> Array:
    """Append `action` and `next_obs` to `history`, of length ≥ 2, and drop its oldest step."""
    step_dim = action.shape[-1] + next_obs.shape[-1]
    return np.concatenate([history[..., step_dim:], action, next_obs], axis=-1, dtype=np.float32)


def get_padding_action(action_low: Any, action_high: Any) -> Any:
    """Return the action that a history holds for the steps before an episode's start."""
    return (action_low + action_high) / 2


def get_step_obs_dim(history_dim: int, action_dim: int, length: int) -> int:
    """Return the size of one observation in a history of `history_dim` components."""
    return (history_dim + action_dim) // length - action_dim


def list_history_names(
    observation_names: Sequence[str], action_names: Sequence[str], length: int
) -> list[str]:
    """Return the names of a history's components, such as `level[t-1]`, `valve[t-1]`, `level`."""
    past_names = [
        f"{name}[t-{lag}]"
        for lag in range(length - 1, 0, -1)
        for name in (*observation_names, *action_names)
    ]
    return [*past_names, *observation_names]
