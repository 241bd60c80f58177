"""Validating Gymnasium spaces, and the wrappers that turn an observation into a policy's input."""

from collections.abc import Iterator
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from offsweep.core.errors import InputError
from offsweep.core.observations import (
    ObservationField,
    ObservationLayout,
    advance_history,
    flatten_observation,
    get_padding_action,
    start_history,
)
from offsweep.policy import Array


def require_flat_box(space: gym.Space[Any], space_name: str) -> gym.spaces.Box:
    """Return `space` if it is a one-dimensional Box, or else raise InputError."""
    if not (isinstance(space, gym.spaces.Box) and len(space.shape) == 1):
        raise _create_unsupported_error(space, f"{space_name} space")
    return space


def describe_observation_space(
    space: gym.Space[Any], space_name: str
) -> tuple[int, ObservationLayout]:
    """Return (obs_dim, layout) for a flat Box or a Dict of boxes, or else raise InputError."""
    if not isinstance(space, gym.spaces.Dict):
        return require_flat_box(space, space_name).shape[0], ()
    layout = tuple(_generate_fields(space, (), space_name))
    return sum(field.size for field in layout), layout


def _generate_fields(
    space: gym.Space[Any], keys: tuple[str, ...], space_name: str
) -> Iterator[ObservationField]:
    if isinstance(space, gym.spaces.Dict) and space.spaces:
        for key in sorted(space.spaces):
            yield from _generate_fields(space[key], (*keys, key), space_name)
        return
    rank = len(space.shape or ())
    is_image = rank > 2 or (rank == 2 and space.dtype == np.uint8)
    if not isinstance(space, gym.spaces.Box) or is_image:
        raise _create_unsupported_error(space, f"{space_name} {'/'.join(keys)}")
    yield ObservationField(keys, space.shape)


def _create_unsupported_error(space: gym.Space[Any], space_name: str) -> InputError:
    return InputError(
        f"{space_name} is {type(space).__name__}, of shape {space.shape}; only a flat Box or, for "
        "observations, a Dict of boxes is supported, which excludes discrete values and images"
    )


class FlatObservation(gym.ObservationWrapper[Array, Any, Any]):
    """Flattens a Dict observation. Unlike Gymnasium's wrapper, it always sorts the keys."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        obs_dim, self._layout = describe_observation_space(env.observation_space, "the observation")
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (obs_dim,))

    def observation(self, observation: Any) -> Array:
        return flatten_observation(observation, self._layout)


class HistoryObservation(gym.Wrapper[Array, Array, Any, Any]):
    """Observes the last `length` observations and the actions between them."""

    def __init__(self, env: gym.Env[Any, Any], length: int) -> None:
        super().__init__(env)
        action_box = require_flat_box(env.action_space, "the action")
        self._length = length
        self._padding_action = get_padding_action(
            action_box.low.astype(np.float32), action_box.high.astype(np.float32)
        )
        [self.step_obs_dim] = require_flat_box(env.observation_space, "the observation").shape
        self.history = start_history(
            np.zeros(self.step_obs_dim, np.float32), self._padding_action, length
        )
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.history.shape)

    def reset(self, **kwargs: Any) -> tuple[Array, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.history = start_history(np.asarray(obs), self._padding_action, self._length)
        return self.history, info

    def step(self, action: Array) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action.copy())
        self.history = advance_history(self.history, action, np.asarray(obs))
        return self.history, reward, terminated, truncated, info
