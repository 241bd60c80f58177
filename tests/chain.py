"""A three-state MDP with exactly computable values, in which only the action's sign matters.

A policy is a mean action per state plus Gaussian noise, so it moves right (a positive action) with
probability Φ(mean / std). Observations are one-hot. A fourth state is terminal, and is observed as
zeros.
"""

import numpy as np
import torch
from scipy.stats import norm

GAMMA, HORIZON, POLICY_STD = 0.8, 4, 0.6
BEHAVIOUR_MEANS = np.array([-0.2, 0.0, -0.1])  # the mean action in each state
REWARDS = np.array([[0.0, 0.3], [0.2, 1.0], [-0.5, 2.0]])  # (state, left or right)
TERMINAL_STATE = 3
TRANSITION_PROBABILITIES = np.array(  # (state, left or right, next state)
    [
        [[0.9, 0.1, 0.0, 0.0], [0.2, 0.8, 0.0, 0.0]],
        [[0.7, 0.2, 0.0, 0.1], [0.0, 0.3, 0.7, 0.0]],
        [[0.0, 0.6, 0.0, 0.4], [0.1, 0.0, 0.7, 0.2]],
    ]
)


def compute_exact_value(means, std=POLICY_STD):
    """Return V(state 0) over `HORIZON` steps by dynamic programming, differentiably in `means`."""
    right_probability = torch.special.ndtr(torch.as_tensor(means).double() / std)
    transitions = torch.tensor(TRANSITION_PROBABILITIES[..., :3])
    values = torch.zeros(3, dtype=torch.float64)
    for _ in range(HORIZON):
        q = torch.tensor(REWARDS) + GAMMA * transitions @ values
        values = (1 - right_probability) * q[:, 0] + right_probability * q[:, 1]
    return values[0]


def compute_log_prob(action, mean):
    """Return the Gaussian log-density, or the log tail mass for an action clipped to ±1."""
    z = (action - mean) / POLICY_STD
    return np.where(abs(action) == 1, norm.logsf(z * action), norm.logpdf(action, mean, POLICY_STD))


def collect_transitions(episode_count, rng):
    """Roll out the behaviour policy, and return the transitions as columns in episode order."""
    episode, state = np.arange(episode_count), np.zeros(episode_count, int)
    columns_per_step = []
    for step in range(HORIZON):
        action = np.clip(
            BEHAVIOUR_MEANS[state] + POLICY_STD * rng.standard_normal(len(state)), -1, 1
        )
        direction = (action > 0).astype(int)
        cumulative_probabilities = TRANSITION_PROBABILITIES[state, direction].cumsum(1)[:, :3]
        next_state = (rng.random((len(state), 1)) > cumulative_probabilities).sum(1)
        is_terminal = next_state == TERMINAL_STATE
        columns_per_step.append(
            {
                "episode": episode,
                "step": np.full(len(state), step),
                "obs": np.eye(4)[state, :3],
                "action": action[:, None],
                "reward": REWARDS[state, direction],
                "next_obs": np.eye(4)[next_state, :3],
                "terminal": is_terminal,
                "log_prob": compute_log_prob(action, BEHAVIOUR_MEANS[state]),
            }
        )
        episode, state = episode[~is_terminal], next_state[~is_terminal]
    columns = {
        name: np.concatenate([step_columns[name] for step_columns in columns_per_step])
        for name in columns_per_step[0]
    }
    order = np.argsort(columns["episode"], kind="stable")
    return {name: column[order] for name, column in columns.items()}


def make_task(episode_count, settings, parents, seed=0):
    """Return a `Task` whose data is `episode_count` episodes of the behaviour policy."""
    from offsweep.runners.preprocessing import create_task

    rng = np.random.default_rng(seed)
    columns = collect_transitions(episode_count, rng)
    columns["end"] = np.diff(columns.pop("episode"), append=-1) != 0  # an episode's last row
    del columns["step"]
    float_columns = {name: column.astype(np.float32) for name, column in columns.items()}
    return create_task(float_columns, settings, parents, rng)


def make_actor(means):
    """Return the one-layer actor whose action in each state is the given mean."""
    return [torch.as_tensor(means).float().atanh()[:, None], torch.zeros(1)]
