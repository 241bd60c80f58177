"""Rolling out a behaviour policy to generate a dataset."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from offsweep.data import field_validation
from offsweep.data.collection.parallel_episodes import generate_episodes
from offsweep.data.dataset import Dataset
from offsweep.data.transitions import RowArrays, assemble_dataset
from offsweep.policy import Array, Policy
from offsweep.simulation.environment import Environment

MIN_TRANSITIONS_PER_PROCESS = 20_000  # two batches of episodes of 1,000 steps


@dataclass(frozen=True)
class RolloutConfig:
    """The parameters that determine a generated dataset."""

    policy: Policy
    environment: Environment
    transitions: int
    """The number of transitions to collect."""
    noise: float = 0.0
    """The standard deviation of Gaussian action noise, for actions scaled to [−1, 1]."""
    seed: int = 0

    def __post_init__(self) -> None:
        # Two observations, an action and a reward, at 4 bytes per float32.
        bytes_per_transition = 4 * (2 * self.policy.obs_dim + self.policy.action_dim + 1)
        field_validation.check_size(bytes_per_transition * self.transitions)


class RolloutBuffer:
    """Preallocated arrays with one row per transition, filled one episode at a time.

    `row_count` is the number of filled rows, and `episode_count` the number of episodes in them.
    `ends` is a boolean mask of each episode's last transition. The names of the array attributes
    are a checkpoint's keys, so renaming one makes existing checkpoints unreadable.
    """

    def __init__(self, config: RolloutConfig) -> None:
        capacity = config.transitions
        obs_dim = len(config.policy.normalizer.obs_mean)
        action_dim = len(config.policy.normalizer.action_low)
        self.row_count = 0
        self.episode_count = 0
        self.obs, self.next_obs = np.empty((2, capacity, obs_dim), np.float32)
        self.actions = np.empty((capacity, action_dim), np.float32)
        self.rewards, self.log_probs = np.zeros((2, capacity), np.float32)
        self.terminals, self.ends = np.zeros((2, capacity), np.bool_)

    def to_bytes(self) -> bytes:
        """Serialise the filled rows as a safetensors checkpoint."""
        filled_columns = {
            name: column[: self.row_count] for name, column in self._get_columns().items()
        }
        return safetensors.numpy.save(filled_columns)

    def load_checkpoint(self, checkpoint: bytes) -> None:
        """Fill the buffer from the result of `to_bytes`."""
        saved_columns = safetensors.numpy.load(checkpoint)
        self.row_count = len(saved_columns["ends"])
        self.episode_count = int(saved_columns["ends"].sum())
        for name, column in self._get_columns().items():
            column[: self.row_count] = saved_columns[name]

    def _get_columns(self) -> dict[str, NDArray[Any]]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}


def collect_transitions(
    config: RolloutConfig, buffer: RolloutBuffer | None = None, max_process_count: int = 1
) -> Generator[float, None, Dataset]:
    """Collect a dataset, yielding the completed fraction after each episode.

    Collection resumes from `buffer` if one is passed. A smaller `config.transitions` gives a prefix
    of the same dataset. The result does not depend on `max_process_count`.
    """
    policy = config.policy
    spaces = config.environment.get_spaces()
    buffer = buffer or RolloutBuffer(config)
    useful_process_count = math.ceil(config.transitions / MIN_TRANSITIONS_PER_PROCESS)
    process_count = min(max_process_count, useful_process_count)
    episodes = generate_episodes(
        config.environment, config.noise, policy, config.seed, buffer.episode_count, process_count
    )
    with closing(episodes):
        while buffer.row_count < config.transitions:
            episode = next(episodes)
            obs, next_obs = episode.observations[:-1], episode.observations[1:]
            new_row_count = min(len(episode.rewards), config.transitions - buffer.row_count)
            row_slice = slice(buffer.row_count, buffer.row_count + new_row_count)
            buffer.obs[row_slice] = obs[:new_row_count]
            buffer.next_obs[row_slice] = next_obs[:new_row_count]
            buffer.actions[row_slice] = episode.actions[:new_row_count]
            buffer.rewards[row_slice] = episode.rewards[:new_row_count]
            if config.noise:
                log_probs = compute_log_probs(policy, obs, episode.actions, config.noise)
                buffer.log_probs[row_slice] = log_probs[:new_row_count]
            buffer.row_count = row_slice.stop
            buffer.episode_count += 1
            if new_row_count == len(episode.rewards):  # the whole episode fitted in the buffer
                buffer.terminals[buffer.row_count - 1] = episode.terminated
                buffer.ends[buffer.row_count - 1] = True
            yield buffer.row_count / config.transitions

    validated_rows = RowArrays(
        field_validation.validate_matrix("the simulator's observation", buffer.obs),
        buffer.actions,
        field_validation.validate_vector("the simulator's reward", buffer.rewards),
        buffer.terminals,
        buffer.ends,
        field_validation.validate_matrix("the simulator's observation", buffer.next_obs),
        log_probs=buffer.log_probs if config.noise else None,
    )
    dataset = assemble_dataset(validated_rows)
    return replace(dataset, action_bounds=(spaces.action_low, spaces.action_high))


def compute_log_probs(policy: Policy, obs: Array, actions: Array, noise_std: float) -> Array:
    """Return each action's log-probability under `policy` with clipped Gaussian noise.

    The result is a sum over action dimensions. A value strictly inside the action bounds adds its
    log-density, in the environment's action units. A value at a bound adds the log-probability of
    the Gaussian tail beyond that bound.
    """
    from scipy.special import log_ndtr  # slow to import, and planning does not need it

    normalizer = policy.normalizer
    z_scores = (
        normalizer.normalize_action(actions) - policy.compute_normalized_action(obs)
    ) / noise_std
    action_std = noise_std * (normalizer.action_high - normalizer.action_low) / 2
    log_densities = -(z_scores**2) / 2 - np.log(action_std * np.sqrt(2 * np.pi))
    is_at_low = actions <= normalizer.action_low
    is_at_high = actions >= normalizer.action_high
    component_log_probs = np.select(
        [is_at_low, is_at_high], [log_ndtr(z_scores), log_ndtr(-z_scores)], log_densities
    )
    log_probs: Array = component_log_probs.sum(-1)
    return log_probs
