"""Replaying a dataset's transitions in the environment, to check that the dynamics match."""

from dataclasses import dataclass

import numpy as np
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.mujoco import MujocoEnv

from offsweep.data.d4rl_ant import get_replay_start
from offsweep.data.dataset import BoolArray, Dataset, IndexArray
from offsweep.data.quality.discontinuities import DynamicsModel
from offsweep.policy import Array
from offsweep.simulation.environment import Env, Environment
from offsweep.simulation.spaces import HistoryObservation

SAMPLE_SIZE = 500  # transitions
VELOCITY_CLIP = 10  # Hopper and Walker2d clip observed velocities to ± this value
# An error up to this many standard deviations is attributed to rounding. The measured error of
# float32 datasets is about 1e-7 with the correct `physics`, and at least 1e-3 with the wrong one.
ROUNDING_TOLERANCE = 1e-4
MAX_JUMP_CANDIDATES = 2000
MIN_JUMP_ERROR = 0.1  # standard deviations
JUMP_ERROR_RATIO = 10  # a jump's error exceeds the candidates' 75th percentile by this factor
MIN_UNEXPLAINED_FRACTION = 0.75  # a jump's error exceeds this fraction of its observation change


@dataclass(frozen=True)
class ReplayErrors:
    """Median one-step errors, in standard deviations of the data."""

    observation_error: float
    reward_error: float
    transition_count: int

    @property
    def is_within_tolerance(self) -> bool:
        """Whether rounding alone explains both errors."""
        return max(self.observation_error, self.reward_error) <= ROUNDING_TOLERANCE


def _compute_change_norms(dataset: Dataset) -> Array:
    """Return the norm of each transition's observation change, in standard deviations.

    It is 0 for a terminal transition, whose next observation may be a placeholder.
    """
    changes = dataset.next_observations - dataset.observations
    changes /= dataset.observations.std(axis=0) + 1e-6
    norms: Array = np.linalg.norm(changes, axis=1) * ~dataset.terminals
    return norms


def measure_replay_errors(dataset: Dataset, environment: Environment) -> ReplayErrors | None:
    """Replay a sample of transitions, and compare the results with the dataset's.

    Return None if the state cannot be set from an observation, or no observation changes.
    """
    # Sample in proportion to the change: a system at equilibrium does not reveal its dynamics.
    weights = _compute_change_norms(dataset).astype(np.float64)
    weights *= is_restorable(dataset.observations)
    sample_size = min(SAMPLE_SIZE, int(np.count_nonzero(weights)))
    if not sample_size:
        return None
    rows = np.random.default_rng(0).choice(len(weights), sample_size, p=weights / weights.sum())
    obs_scale = dataset.observations[rows].std(axis=0) + 1e-6
    reward_scale = dataset.rewards[rows].std() + 1e-3 * np.abs(dataset.rewards[rows]).mean() + 1e-9
    errors = []
    with environment.make() as env:
        for row in rows:
            start_row = get_replay_start(environment, dataset, row)
            if not set_state_from_observation(env, dataset.observations[start_row]):
                return None
            for action in dataset.actions[start_row : row + 1]:
                next_obs, reward, *_ = env.step(action.copy())
            obs_errors = np.abs(next_obs - dataset.next_observations[row]) / obs_scale
            reward_error = abs(float(reward) - dataset.rewards[row]) / reward_scale
            errors.append((obs_errors.mean(), reward_error))
    median_obs_error, median_reward_error = np.median(errors, axis=0).tolist()
    return ReplayErrors(median_obs_error, median_reward_error, len(errors))


def find_replay_jumps(model: DynamicsModel, environment: Environment) -> IndexArray:
    """Return the indices of the jumps: the transitions whose replay error is an outlier.

    Only the MAX_JUMP_CANDIDATES transitions with the largest residuals under `model` are replayed.
    """
    transitions = model.transitions
    rows = np.flatnonzero(transitions.is_transition & is_restorable(transitions.observations))
    if not len(rows):
        return rows
    ranking = np.argsort(-model.compute_scores(slice(None))[rows])
    candidates = np.sort(rows[ranking[:MAX_JUMP_CANDIDATES]])
    with environment.make() as env:
        if not set_state_from_observation(env, transitions.observations[rows[0]]):
            return rows[:0]

        predictions = []
        for row in candidates:
            set_state_from_observation(env, transitions.observations[row])
            next_obs, *_ = env.step(transitions.actions[row].copy())
            predictions.append(next_obs)

    def compute_distances(observations: Array) -> Array:
        """Return the mean standardised distance to the next observations, on scored components."""
        differences = observations - transitions.next_observations[candidates]
        component_distances = np.abs(differences) * model.inverse_std
        distances: Array = component_distances[:, model.components].mean(axis=1)
        return distances

    errors = compute_distances(np.array(predictions))
    # Sensor noise raises the errors of most candidates, whereas resets raise only a few.
    threshold = max(MIN_JUMP_ERROR, JUMP_ERROR_RATIO * float(np.quantile(errors, 0.75)))
    # Slightly wrong physics still predicts most of the observation change.
    observation_changes = compute_distances(transitions.observations[candidates])
    is_unexplained = errors > MIN_UNEXPLAINED_FRACTION * observation_changes
    jumps: IndexArray = candidates[(errors > threshold) & is_unexplained]
    return jumps


def is_restorable(observations: Array) -> BoolArray:
    """Return a mask of the observations that determine the state: those with no clipped value."""
    is_unclipped: BoolArray = (np.abs(observations) != VELOCITY_CLIP).all(axis=1)
    return is_unclipped


def set_state_from_observation(env: Env, obs: Array, seed: int = 0) -> bool:
    """Set `env` to the state that produces `obs`, and return whether that was possible.

    The layout of an observation is inferred by comparing it with the state after a reset.
    """
    reset_obs, _ = env.reset(seed=seed)
    if isinstance(env, HistoryObservation):
        env.history = obs
        return set_state_from_observation(env.env, obs[-env.step_obs_dim :], seed)
    base_env = env.unwrapped
    if isinstance(base_env, MujocoEnv):
        return _set_mujoco_state(base_env, reset_obs, obs)
    if isinstance(base_env, PendulumEnv) and np.array_equal(reset_obs, base_env._get_obs()):
        base_env.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]], np.float64)
        return True
    # Some other environments, such as MountainCarContinuous, observe their `state` attribute.
    state = getattr(base_env, "state", [])
    if np.shape(state) == obs.shape and np.allclose(state, reset_obs):
        base_env.state = obs.astype(np.asarray(state).dtype)  # type: ignore[attr-defined]
        return True
    return False


def _set_mujoco_state(env: MujocoEnv, reset_obs: Array, obs: Array) -> bool:
    positions, velocities = env.data.qpos, env.data.qvel
    # Locomotion tasks omit x, or x and y, from the observation.
    for omitted_position_count in (0, 1, 2):
        velocity_start = len(positions) - omitted_position_count
        velocity_stop = velocity_start + len(velocities)
        expected_obs = np.concatenate([positions[omitted_position_count:], velocities])
        if np.array_equal(reset_obs[:velocity_stop], expected_obs):
            new_positions = np.concatenate(
                [positions[:omitted_position_count], obs[:velocity_start]]
            )
            env.set_state(new_positions, obs[velocity_start:velocity_stop])
            return True
    return False
