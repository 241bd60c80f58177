"""Rolling out a policy's episodes in an environment."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from offsweep.policy import Array, Policy
from offsweep.simulation.environment import Environment
from offsweep.simulation.vector_env import make_vector_env

# The rounding error of a matrix product depends on the matrices' shapes. The policy's input
# therefore always has this many rows, and episode i always uses row i mod EPISODES_PER_BATCH, so an
# episode is bitwise identical however many episodes are requested.
EPISODES_PER_BATCH = 10


@dataclass(frozen=True)
class Episode:
    observations: Array
    """Shape (step_count + 1, obs_dim). The last row is the observation after the last action."""
    actions: Array
    """Shape (step_count, action_dim)."""
    rewards: NDArray[np.float64]
    """Shape (step_count,)."""
    terminated: bool
    """False if the time limit truncated the episode."""
    success: bool | None = None
    """Whether the goal was reached on any step. None if the task has no goal."""


def create_episode_rng(rng_seed: int, episode_index: int) -> np.random.Generator:
    return np.random.default_rng([rng_seed, episode_index])


def draw_reset_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**32))


class Simulator:
    """Runs a batch of episodes in lockstep, with one policy call per step for the whole batch.

    `noise_std` is the standard deviation of Gaussian action noise, for actions scaled to [−1, 1].
    """

    def __init__(self, environment: Environment, noise_std: float = 0) -> None:
        self._vector_env = make_vector_env(environment)
        self._noise_std = noise_std

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._vector_env.close()

    def generate_episodes(
        self, policy: Policy, rng_seed: int, episode_count: int | None = None, start_index: int = 0
    ) -> Iterator[Episode]:
        """Yield the episodes with indices in [start_index, episode_count).

        If `episode_count` is None, the iterator is infinite. The random draws of episode i depend
        only on (rng_seed, i).
        """
        first_batch_start = start_index - start_index % EPISODES_PER_BATCH
        for batch_start in itertools.count(first_batch_start, EPISODES_PER_BATCH):
            batch_stop = batch_start + EPISODES_PER_BATCH
            if episode_count is not None:
                batch_stop = min(batch_stop, episode_count)
            if batch_stop <= max(batch_start, start_index):
                return
            episode_indices = range(batch_start, batch_stop)
            rngs = [create_episode_rng(rng_seed, index) for index in episode_indices]
            # The first batch may begin before `start_index`; those episodes are run and discarded.
            skip_count = max(0, start_index - batch_start)
            yield from self._run_batch(policy, rngs)[skip_count:]

    def compute_returns(self, policy: Policy, rng_seed: int, episode_count: int) -> list[float]:
        """Return the undiscounted return of each of the first `episode_count` episodes."""
        episodes = self.generate_episodes(policy, rng_seed, episode_count)
        return [float(episode.rewards.sum()) for episode in episodes]

    def _run_batch(self, policy: Policy, rngs: list[np.random.Generator]) -> list[Episode]:
        """Run one episode for each random generator in `rngs`."""
        env_count = len(rngs)
        obs = np.zeros((EPISODES_PER_BATCH, len(policy.normalizer.obs_mean)), np.float32)
        reset_seeds = list(map(draw_reset_seed, rngs))
        self._vector_env.reset(
            env_count, lambda env, env_index: env.reset(seed=reset_seeds[env_index])[0], obs
        )
        obs_history = [obs.copy()]
        action_history = []
        active_indices: Sequence[int] = range(env_count)
        while active_indices:
            normalized_actions = policy.compute_normalized_action(obs)
            if self._noise_std:
                for env_index in active_indices:
                    noise = rngs[env_index].standard_normal(normalized_actions.shape[1])
                    normalized_actions[env_index] += self._noise_std * noise
            actions = policy.normalizer.denormalize_action(normalized_actions)
            action_history.append(actions)
            active_indices = self._vector_env.step(active_indices, actions, obs)
            obs_history.append(obs.copy())

        # From (step, environment, dim) to (environment, step, dim).
        obs_by_env = np.array(obs_history).swapaxes(0, 1)
        actions_by_env = np.array(action_history).swapaxes(0, 1)
        episodes = []
        for env_index in range(env_count):
            rewards, terminated = self._vector_env.get_episode_result(
                env_index, actions_by_env[env_index]
            )
            step_count = len(rewards)
            episode_obs = obs_by_env[env_index, : step_count + 1]
            episode_actions = actions_by_env[env_index, :step_count]
            success = self._vector_env.get_success(env_index)
            episodes.append(Episode(episode_obs, episode_actions, rewards, terminated, success))
        return episodes
