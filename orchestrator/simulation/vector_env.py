"""Vector environments, which step several episodes in lockstep in one process."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from offsweep.policy import Array
from offsweep.simulation.environment import Env, Environment

Interval = tuple[float, float]
UNBOUNDED: Interval = (-np.inf, np.inf)

ResetFunction = Callable[[Env, int], Any]
"""Takes (env, env_index), sets `env` to that episode's initial state, and returns its obs."""


class VectorEnvironment(Protocol):
    """A batch of environments without autoreset. Row i of an array belongs to environment i."""

    def reset(self, env_count: int, reset_env: ResetFunction, obs: Array) -> None:
        """Start `env_count` episodes, and write their initial observations into `obs`."""

    def step(self, active_indices: Sequence[int], actions: Array, obs: Array) -> Sequence[int]:
        """Step `active_indices`, update `obs` in place, and return the indices still active."""

    def get_episode_result(
        self, env_index: int, actions: Array
    ) -> tuple[NDArray[np.float64], bool]:
        """Return a finished episode's rewards, and whether it terminated.

        `actions` is that environment's action history, which may extend past the episode's end.
        """

    def get_success(self, env_index: int) -> bool | None:
        """Return whether a finished episode reached its goal, or None if the task has none."""

    def close(self) -> None: ...


def update_success(success: bool | None, info: Mapping[str, Any]) -> bool | None:
    """Return whether the goal was reached before, or on the step that returned `info`."""
    for key in "success", "is_success":
        if key in info:
            return success or bool(np.all(info[key]))
    if "episode_task_completions" in info:  # Kitchen, whose goal is to complete every task
        return success or set(info["tasks_to_complete"]) <= set(info["episode_task_completions"])
    return success


def make_vector_env(environment: Environment) -> VectorEnvironment:
    """Step MuJoCo directly for an unmodified planar locomotion task, or else use Gymnasium."""
    is_modified = environment.kwargs or environment.wrappers or environment.history > 1
    if environment.id in LOCOMOTION_TASKS and not is_modified:
        return MujocoVectorEnv(environment)
    return GymnasiumVectorEnv(environment)


class GymnasiumVectorEnv:
    """Runs any Gymnasium environment, with one instance per episode."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._envs: list[Env] = []

    def reset(self, env_count: int, reset_env: ResetFunction, obs: Array) -> None:
        self._envs += [self._environment.make() for _ in range(len(self._envs), env_count)]
        self._rewards: list[list[Any]] = [[] for _ in range(env_count)]
        self._terminated = [False] * env_count
        self._successes: list[bool | None] = [None] * env_count
        for env_index in range(env_count):
            obs[env_index] = reset_env(self._envs[env_index], env_index)

    def step(self, active_indices: Sequence[int], actions: Array, obs: Array) -> Sequence[int]:
        next_active_indices = []
        for env_index in active_indices:
            action = actions[env_index].copy()  # an environment may modify its action in place
            obs[env_index], reward, terminated, truncated, info = self._envs[env_index].step(action)
            self._successes[env_index] = update_success(self._successes[env_index], info)
            self._rewards[env_index].append(reward)
            self._terminated[env_index] = bool(terminated)
            if not (terminated or truncated):
                next_active_indices.append(env_index)
        return next_active_indices

    def get_episode_result(
        self, env_index: int, actions: Array
    ) -> tuple[NDArray[np.float64], bool]:
        return np.array(self._rewards[env_index], np.float64), self._terminated[env_index]

    def get_success(self, env_index: int) -> bool | None:
        return self._successes[env_index]

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()


@dataclass(frozen=True)
class LocomotionTask:
    """The reward and termination parameters that Gymnasium documents for a planar task.

    "Healthy" is Gymnasium's term for a state that does not terminate the episode: one that is
    within all of the `healthy_*_range` fields, which are open intervals.
    """

    ctrl_cost_weight: float
    healthy_reward: float = 0.0
    """The reward for each step that does not terminate the episode."""
    terminal_healthy_reward: float = 0.0
    """The terminating step's healthy reward: `healthy_reward` in a v4 task, and 0 in v5."""
    max_observed_velocity: float = np.inf
    """Observed velocities are clipped to plus or minus this value."""
    healthy_z_range: Interval = UNBOUNDED
    """Applies to the height of the torso."""
    healthy_angle_range: Interval = UNBOUNDED
    """Applies to the angle of the torso."""
    healthy_state_range: Interval = UNBOUNDED
    """Applies to the joint angles and to all velocities."""


_HOPPER = LocomotionTask(
    ctrl_cost_weight=1e-3,
    healthy_reward=1.0,
    terminal_healthy_reward=1.0,
    max_observed_velocity=10.0,
    healthy_z_range=(0.7, np.inf),
    healthy_angle_range=(-0.2, 0.2),
    healthy_state_range=(-100.0, 100.0),
)
_WALKER = LocomotionTask(
    ctrl_cost_weight=1e-3,
    healthy_reward=1.0,
    terminal_healthy_reward=1.0,
    max_observed_velocity=10.0,
    healthy_z_range=(0.8, 2.0),
    healthy_angle_range=(-1.0, 1.0),
)
LOCOMOTION_TASKS = {
    "Hopper-v4": _HOPPER,
    "Hopper-v5": replace(_HOPPER, terminal_healthy_reward=0.0),
    "Walker2d-v4": _WALKER,
    "Walker2d-v5": replace(_WALKER, terminal_healthy_reward=0.0),
    "HalfCheetah-v4": LocomotionTask(ctrl_cost_weight=0.1),
    "HalfCheetah-v5": LocomotionTask(ctrl_cost_weight=0.1),
}


class MujocoVectorEnv:
    """Steps a planar locomotion task directly in MuJoCo, bitwise identically to Gymnasium.

    The Python code in Gymnasium's `step` adds up to 50% to the physics time. Here one array
    operation covers all environments, and rewards are computed once, when an episode has ended.
    """

    def __init__(self, environment: Environment) -> None:
        import mujoco

        task = LOCOMOTION_TASKS[environment.id]
        self._task = task
        self._env = environment.make()
        self._mujoco_env = cast(Any, self._env.unwrapped)
        self._mj_step = mujoco.mj_step
        self._max_episode_steps = (
            environment.max_episode_steps or environment.get_spec().max_episode_steps
        )
        # A state is (x, z, torso angle, joint angles, velocities). An observation omits x.
        position_count = self._mujoco_env.model.nq
        velocity_count = self._mujoco_env.model.nv
        self._obs_limits = np.array(
            [np.inf] * (position_count - 1) + [task.max_observed_velocity] * velocity_count
        )
        healthy_ranges = [UNBOUNDED, task.healthy_z_range, task.healthy_angle_range]
        healthy_ranges += [task.healthy_state_range] * (
            position_count + velocity_count - len(healthy_ranges)
        )
        self._healthy_low, self._healthy_high = np.array(healthy_ranges).T

    def reset(self, env_count: int, reset_env: ResetFunction, obs: Array) -> None:
        position_count = self._mujoco_env.model.nq
        self._states = np.zeros((env_count, len(self._healthy_low)))
        # Per environment: its MjData, views of that MjData, and views of its row of `_states`.
        # They are cached so that `step` does no attribute lookup or slicing for them.
        self._cached_views = []
        for env_index, state in enumerate(self._states):
            obs[env_index] = reset_env(self._env, env_index)
            state[:] = self._mujoco_env.state_vector()
            data = copy.copy(self._mujoco_env.data)
            positions, velocities = state[:position_count], state[position_count:]
            self._cached_views.append(
                (data, data.ctrl, data.qpos, data.qvel, positions, velocities)
            )
        self._x_history = [self._states[:, 0].copy()]
        self._termination_steps: dict[int, int] = {}  # by environment index

    def step(self, active_indices: Sequence[int], actions: Array, obs: Array) -> Sequence[int]:
        model = self._mujoco_env.model
        frame_skip = self._mujoco_env.frame_skip
        states = self._states
        for env_index in active_indices:
            data, ctrl, qpos, qvel, positions, velocities = self._cached_views[env_index]
            ctrl[...] = actions[env_index]
            self._mj_step(model, data, frame_skip)
            positions[...] = qpos
            velocities[...] = qvel
        obs_limits = self._obs_limits
        obs[: len(states)] = np.minimum(np.maximum(states[:, 1:], -obs_limits), obs_limits)
        self._x_history.append(states[:, 0].copy())
        step_count = len(self._x_history) - 1
        if self._task.healthy_z_range != UNBOUNDED:  # HalfCheetah never terminates
            is_in_range = (self._healthy_low < states) & (states < self._healthy_high)
            is_healthy = is_in_range.all(1).tolist()
            self._termination_steps |= {
                env_index: step_count for env_index in active_indices if not is_healthy[env_index]
            }
            active_indices = [env_index for env_index in active_indices if is_healthy[env_index]]
        return [] if step_count == self._max_episode_steps else active_indices

    def get_episode_result(
        self, env_index: int, actions: Array
    ) -> tuple[NDArray[np.float64], bool]:
        terminated = env_index in self._termination_steps
        step_count = self._termination_steps.get(env_index, len(self._x_history) - 1)
        x_positions = [x_by_env[env_index] for x_by_env in self._x_history[: step_count + 1]]
        forward_rewards = np.diff(x_positions) / self._mujoco_env.dt
        healthy_rewards = np.full(step_count, self._task.healthy_reward)
        if terminated:
            healthy_rewards[-1] = self._task.terminal_healthy_reward
        ctrl_costs = self._task.ctrl_cost_weight * np.square(actions[:step_count]).sum(1)
        return forward_rewards + healthy_rewards - ctrl_costs, terminated

    def get_success(self, env_index: int) -> bool | None:
        return None

    def close(self) -> None:
        self._env.close()
