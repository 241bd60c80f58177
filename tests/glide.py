"""`Glide`, a 2-D point-mass environment, with a suboptimal behaviour policy.

The action is a velocity, and the reward is minus the L1 distance from the origin.
"""

import gymnasium as gym
import numpy as np
from scipy.stats import norm

EPISODE_LENGTH = 10
TIME_STEP = 0.15
BEHAVIOUR_GAIN = 0.2  # the optimal gain, 1 / TIME_STEP ≈ 6.7, is far higher
ENV_SPEC = {"id": "tests.glide:Glide", "max_episode_steps": EPISODE_LENGTH}


class Glide(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-2, 2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        return self.position, {}

    def step(self, action):
        self.position = self.position + TIME_STEP * action
        reward = -float(np.abs(self.position).sum())
        return self.position, reward, False, False, {}


def compute_behaviour_action(obs):
    """Return the behaviour policy's mean action: proportional control towards the origin."""
    return -BEHAVIOUR_GAIN * obs


def collect_dataset(episode_count=300, noise=0.5):
    """Return the columns of a dataset whose actions have Gaussian noise with std `noise`.

    `log_prob` ignores clipping, because the default noise rarely reaches the action bounds.
    """
    env = Glide()
    rng = np.random.default_rng(0)
    rows = []
    for episode in range(episode_count):
        obs, _ = env.reset(seed=episode)
        for _ in range(EPISODE_LENGTH):
            action = np.clip(compute_behaviour_action(obs) + noise * rng.standard_normal(2), -2, 2)
            next_obs, reward, *_ = env.step(action)
            rows.append((obs, action, reward, next_obs, episode))
            obs = next_obs
    column_names = "obs", "action", "reward", "next_obs", "episode"
    arrays = [np.array(values) for values in zip(*rows, strict=True)]
    columns = dict(zip(column_names, arrays, strict=True))
    if noise:
        action_noise = columns["action"] - compute_behaviour_action(columns["obs"])
        columns["log_prob"] = norm.logpdf(action_noise, scale=noise).sum(1)
    return columns


def compute_mean_return(policy, gamma=1.0):
    """Return the mean discounted return of `policy` over a 20 × 20 grid of initial states."""
    coordinates = np.linspace(-0.95, 0.95, 20)
    positions = np.stack(np.meshgrid(coordinates, coordinates), axis=-1).reshape(-1, 2)
    discounted_return = 0
    for step in range(EPISODE_LENGTH):
        positions = positions + TIME_STEP * policy(positions)
        discounted_return -= gamma**step * np.abs(positions).sum(1).mean()
    return discounted_return
