"""Environments whose true action gradient is known, and critics with fixed weights.

The state rotates by a fixed angle, regardless of the action. The behaviour policy's action is
s / 2, and the reward is s[0] + sign · ACTION_GAIN · (a − s / 2), where sign is 1 or −1. So
∇ₐQ = sign · ACTION_GAIN, and a noise-free dataset does not depend on the sign.
"""

import gymnasium as gym
import numpy as np

from offsweep.algorithms.registry import Phased
from tests.glide import Glide

ACTION_GAIN = np.array([1.0, -0.5])
ROTATION = np.array([[np.cos(1), -np.sin(1)], [np.sin(1), np.cos(1)]])
EPISODE_LENGTH = 20


class RotationEnv(gym.Env):
    observation_space = gym.spaces.Box(-2, 2, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, sign=1):
        self.sign = sign

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.7, 0.7, 2)
        return self.get_observation(), {}

    def step(self, action):
        reward = self.state[0] + self.sign * ACTION_GAIN @ (action - self.state / 2)
        self.state = ROTATION @ self.state
        return self.get_observation(), reward, False, False, {}

    def get_observation(self):
        return self.state.copy()


class UnrestorableRotationEnv(RotationEnv):
    """Its observation differs from its state, so the state cannot be restored from a dataset."""

    def get_observation(self):
        return self.state**3


class RestorableGlide(Glide):
    """`diagnose` restores an environment's state through its attribute `state`."""

    @property
    def state(self):
        return self.position

    @state.setter
    def state(self, position):
        self.position = position


def collect_dataset(sign=1, noise=0.0, episode_count=60):
    env = RotationEnv(sign)
    rng = np.random.default_rng(0)
    rows = []
    for episode in range(episode_count):
        obs, _ = env.reset(seed=episode)
        for _ in range(EPISODE_LENGTH):
            action = obs / 2 + noise * rng.uniform(-1, 1, 2)
            next_obs, reward, *_ = env.step(action)
            rows.append((obs, action, reward + 0.0, next_obs, episode))  # + 0.0 turns −0.0 into 0.0
            obs = next_obs
    names = "obs", "action", "reward", "next_obs", "episode"
    columns = map(np.array, zip(*rows, strict=True))
    return dict(zip(names, columns, strict=True))


class FixedCritic(Phased):
    """`phased` with the untrained critic Q(s, a) = s[0] + gradient_scale · ACTION_GAIN · a."""

    gradient_scale: float

    def stage(self, name, learner, **options):
        if name == "critic":
            learner = f"{__name__}:build_fixed_critic"
            options["gradient_scale"] = self.gradient_scale
        return super().stage(name, learner, **options)


def build_fixed_critic(task):
    from dataclasses import replace

    import torch

    from offsweep.algorithms import phased

    learner = phased.build_critic_learner(replace(task, settings={**task.settings, "hidden": [1]}))
    action_weights = task.settings["gradient_scale"] * ACTION_GAIN
    weights = torch.tensor([1, 0, *action_weights], dtype=torch.float32)
    # Axis 0, of size 2, indexes the two critics.
    ones = torch.ones(2, 1)
    # The hidden layer's weights and bias, and then the output layer's. The bias of 100 keeps the
    # one hidden ReLU in its linear range, and the output bias subtracts it again.
    critics = [weights.expand(2, 4)[..., None], 100 * ones, ones[..., None], -100 * ones]
    state = learner.state | {"critic": critics, "critic_target": critics}
    return replace(learner, state=state, schedule=[(1, compute_metrics_only)])


def compute_metrics_only(state, batch, noise, hyper):
    """An update that logs the critic's metrics, and changes no weights."""
    from offsweep.algorithms import phased

    _, metrics = phased.update_critic(state, batch, noise, hyper, penalised=False)
    return {}, metrics
