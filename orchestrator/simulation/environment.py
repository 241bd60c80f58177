"""A serialisable description of a Gymnasium environment, from which any process can create it."""

import pkgutil
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from offsweep.core.errors import InputError, format_suggestion, prefix_errors
from offsweep.core.import_paths import resolve_import_path
from offsweep.core.observations import ObservationLayout
from offsweep.core.reference_scores import (
    D4RL_MAX_EPISODE_STEPS,
    D4RL_REFERENCE_RETURNS,
    ReferenceReturns,
)
from offsweep.policy import Array
from offsweep.simulation import robotics
from offsweep.simulation.spaces import (
    FlatObservation,
    HistoryObservation,
    describe_observation_space,
    require_flat_box,
)

Env = gym.Env[Any, Any]
Physics = Literal["current", "d4rl"]
"""The masses and inertias of the installed MuJoCo (`current`), or of MuJoCo < 2.1.1 (`d4rl`)."""

ALWAYS_ZERO = "always_zero"
"""offsweep's own value for Ant-v4's `use_contact_forces`, which matches D4RL's Ant datasets.

The observation includes the contact forces, but they and the contact cost are always 0.
"""


@dataclass(frozen=True)
class Spaces:
    """An environment's observation size, action bounds and time limit."""

    obs_dim: int
    """Of one step's observation, without a history."""
    action_low: Array
    action_high: Array
    max_episode_steps: int
    observation_layout: ObservationLayout = ()

    @property
    def action_dim(self) -> int:
        return len(self.action_low)


@dataclass(frozen=True)
class Environment:
    """The arguments that create an environment. The field names are part of the store format."""

    id: str
    """A registered id, `module:id` if importing `module` registers the id, or `module:Class`."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    wrappers: Sequence[tuple[str, Mapping[str, Any]]] = ()
    """Each wrapper's import path and keyword arguments, innermost first."""
    physics: Physics = "current"
    history: int = 1
    """The number of consecutive observations that make up one. See `core.observations`."""

    @classmethod
    def from_name(cls, name: str, physics: Physics = "current") -> Self:
        """Build from `name`: a Gymnasium id, `module:id`, `module:Class` or `file.py:Class`."""
        return cls(resolve_import_path(name, Path()), physics=physics)

    @property
    def title(self) -> str:
        """The name to display: the id and, for a MuJoCo task, the physics setting."""
        if self.physics == "d4rl":
            return f"{self.id}, in D4RL's physics"
        return f"{self.id}, in current physics" if self.is_gymnasium_mujoco() else self.id

    @property
    def reference_returns(self) -> ReferenceReturns | None:
        """D4RL's random and expert returns if this is an unmodified D4RL task, or else None."""
        # D4RL's own Ant task sets `use_contact_forces`, so that is not a modification.
        is_modified = bool(self.kwargs.keys() - {"use_contact_forces"} or self.wrappers)
        if is_modified or self.max_episode_steps not in (None, D4RL_MAX_EPISODE_STEPS):
            return None
        return D4RL_REFERENCE_RETURNS.get(re.sub(r"-v\d+$", "", self.id))

    def to_settings(self) -> dict[str, Any]:
        """Return the fields for a stage's key, which omits `history` unless it is used."""
        settings = asdict(self)
        if self.history == 1:
            del settings["history"]
        return settings

    def is_gymnasium_mujoco(self) -> bool:
        return _is_gymnasium_mujoco(self.get_spec())

    def get_spec(self) -> EnvSpec:
        """Resolve `id` to a Gymnasium EnvSpec. Raise InputError if it is unknown."""
        check_not_mujoco_py(self.id)
        module, _, name = self.id.rpartition(":")
        try:
            if module and hasattr(pkgutil.resolve_name(module), name):
                return EnvSpec(name, entry_point=self.id)
        except Exception as error:
            raise InputError(f"cannot import {module}: {type(error).__name__}: {error}") from None
        if name not in gym.registry and robotics.is_robotics_id(name):
            with prefix_errors(name):
                robotics.register_environments()
        if name not in gym.registry:
            suggestion = format_suggestion(name, reversed(gym.registry))
            raise InputError(f"{self.id} is not a Gymnasium environment; {suggestion}")
        return gym.registry[name]

    def make(self, **extra_kwargs: Any) -> Env:
        """Create a new instance of the environment, whose observations are a policy's inputs."""
        env = self._make_with_own_observations(extra_kwargs)
        if isinstance(env.observation_space, gym.spaces.Dict):
            env = FlatObservation(env)
        return HistoryObservation(env, self.history) if self.history > 1 else env

    def _make_with_own_observations(self, extra_kwargs: Mapping[str, Any]) -> Env:
        from gymnasium.envs.mujoco import MujocoEnv  # slow to import, and planning needs no MuJoCo

        from offsweep.simulation.d4rl_physics import apply_legacy_capsule_inertia

        spec, kwargs = self.get_spec(), {**self.kwargs, **extra_kwargs}
        if robotics.is_robotics_spec(spec):
            robotics.register_environments()
        if kwargs.get("use_contact_forces") == ALWAYS_ZERO:
            # Ant-v4 clips the forces to this range before it observes them or computes their cost.
            kwargs |= {"use_contact_forces": True, "contact_force_range": (0.0, 0.0)}
        with warnings.catch_warnings():
            # HalfCheetah's model file uses this attribute.
            warnings.filterwarnings("ignore", ".*'settotalmass' is deprecated")
            env = gym.make(spec, self.max_episode_steps, disable_env_checker=True, **kwargs)
            if robotics.is_robotics_spec(spec):
                robotics.remove_temporary_model(env.unwrapped)
            if self.physics == "d4rl":
                base_env = env.unwrapped
                if not isinstance(base_env, MujocoEnv):
                    raise InputError(
                        f"{self.id} is not a MuJoCo task, so physics: d4rl does not apply"
                    )
                apply_legacy_capsule_inertia(base_env.model, base_env.fullpath)
        for import_path, wrapper_kwargs in self.wrappers:
            wrapper_class = pkgutil.resolve_name(import_path)
            env = wrapper_class(env, **wrapper_kwargs)
        return env

    def get_spaces(self) -> Spaces:
        """Return the observation size, action bounds and time limit.

        Raise InputError unless the environment can be created, and has supported spaces, finite
        action bounds and a time limit.
        """
        try:
            with self._make_with_own_observations({}) as env:
                obs_space, action_space = env.observation_space, env.action_space
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{self.id} cannot be created: {type(error).__name__}: {error}"
            ) from None
        obs_dim, layout = describe_observation_space(obs_space, f"{self.id}'s observation")
        action_box = require_flat_box(action_space, f"{self.id}'s action")
        if not action_box.is_bounded() or not (action_box.low < action_box.high).all():
            raise InputError(
                f"{self.id}'s actions need finite bounds, but its space is {action_box}"
            )
        max_episode_steps = self.max_episode_steps or self.get_spec().max_episode_steps
        if not max_episode_steps:
            raise InputError(f"{self.id} has no time limit; give max_episode_steps")
        action_low = action_box.low.astype(np.float32)
        action_high = action_box.high.astype(np.float32)
        return Spaces(obs_dim, action_low, action_high, max_episode_steps, layout)


def check_not_mujoco_py(env_id: str) -> None:
    """Raise InputError, naming a replacement, for a MuJoCo task before v4: it needs mujoco-py."""
    task, _, version = env_id.rpartition("-v")
    # Pusher-v4 does not run on MuJoCo 3 or later.
    replacement = gym.registry.get("Pusher-v5" if task == "Pusher" else f"{task}-v4")
    if version not in ("0", "1", "2", "3"):
        return
    if not replacement or not _is_gymnasium_mujoco(replacement):
        return
    message = (
        f"{env_id} needs mujoco-py, which is not supported; use --env {replacement.id} "
        f"--physics d4rl (in a spec, env: {replacement.id} with physics: d4rl)"
    )
    if task.startswith("Humanoid"):
        message += f". {replacement.id} observes contact forces, which are zero in mujoco-py 2"
    raise InputError(message)


def _is_gymnasium_mujoco(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("gymnasium.envs.mujoco")
