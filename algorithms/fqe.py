"""Fitted Q evaluation (Le, Voloshin and Yue, 2019): a fixed policy's value, from the dataset.

It estimates the return of an episode's first `horizon` steps, to be comparable with simulator
rollouts and importance sampling. Q therefore has an extra input, `remaining`, which at timestep t
is (1 − γ^(horizon − t)) / (1 − γ^horizon): 1 at t = 0, and 0 at t = horizon.
"""

import torch
from torch import Tensor

from offsweep.algorithms import episodes, losses
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, act, init_mlp, value
from offsweep.algorithms.optim import descend, follow, with_target

# Sets the Polyak rate: tau = min(1, BACKUPS_PER_HORIZON_STEP · effective_horizon / steps). Training
# amounts to about tau · steps Bellman backups, enough to make the result independent of the
# initial Q.
BACKUPS_PER_HORIZON_STEP = 10


def build_fqe_learner(task: Task) -> Learner:
    """Build the learner. Rewards are divided by a scale, `state["unit"]`, so Q is of order 1."""
    data, settings = task.data, task.settings
    gamma = settings["gamma"]
    horizon = infer_horizon(task.ends, data["terminal"], gamma)
    effective_horizon = compute_effective_horizon(gamma, horizon)
    value_scale = data["reward"].abs().mean().clamp_min(1e-12) * effective_horizon
    tau = torch.tensor(min(1.0, BACKUPS_PER_HORIZON_STEP * effective_horizon / settings["steps"]))

    # The dynamics are time-invariant, so a row with t ≥ horizon is relabelled as t % horizon.
    timesteps = episodes.get_timesteps(task.ends) % horizon
    columns = {
        "reward": data["reward"] / value_scale,
        "remaining": compute_remaining_fraction(timesteps, gamma, horizon),
        "next_remaining": compute_remaining_fraction(timesteps + 1, gamma, horizon),
        "next_action": task.compute_column(act, task.parents["policy"]["actor"], "next_obs"),
    }

    # Initialise the network to the constant output whose mean TD error is zero. From an output of
    # 0, Q would overshoot its fixed point for many updates.
    bootstrap_weight = gamma * (1 - data["terminal"]) * columns["next_remaining"]
    initial_output = columns["reward"].mean() / (columns["remaining"] - bootstrap_weight).mean()
    layer_sizes = [task.obs_dim + 1 + task.action_dim, *settings["hidden"], 1]
    *hidden_params, output_weight, _ = init_mlp(task.rng, layer_sizes)
    state = with_target("q", [*hidden_params, 0 * output_weight, initial_output[None]])
    state |= {"unit": [value_scale], "tau": [tau]}
    return Learner(state, data | columns, [(1, update_q)])


def infer_horizon(ends: Tensor, terminal: Tensor, gamma: float) -> int:
    """Return the horizon: the number of steps that an estimated return covers.

    Take the largest H, up to the longest episode's length, such that at most 10% of the episodes
    are truncated (end without `terminal`) at a length below H. Then cap H at the number of
    timesteps t with γᵗ ≥ 0.001. The last episode never counts as truncated, since data collection
    may have stopped within it. `ends` is a boolean mask of each episode's last row.
    """
    lengths = episodes.get_timesteps(ends)[ends] + 1
    is_truncated = terminal[ends] == 0
    truncated_lengths = lengths[:-1][is_truncated[:-1]].sort().values
    max_truncated_count = len(lengths) // 10
    if max_truncated_count < len(truncated_lengths):
        horizon = int(truncated_lengths[max_truncated_count])
    else:
        horizon = int(lengths.max())
    return int((gamma ** torch.arange(horizon) >= 1e-3).sum())


def compute_effective_horizon(gamma: float, horizon: int) -> float:
    """Return Σₜ γᵗ over 0 ≤ t < `horizon`."""
    return (1 - gamma**horizon) / (1 - gamma)


def compute_remaining_fraction(timesteps: Tensor, gamma: float, horizon: int) -> Tensor:
    """Return Q's input `remaining`, (1 − γ^(horizon − t)) / (1 − γ^horizon), for each timestep."""
    return (1 - gamma ** (horizon - timesteps).float()) / (1 - gamma**horizon)


def compute_q(network: Params, obs: Tensor, remaining: Tensor, action: Tensor) -> Tensor:
    """Return the finite-horizon Q, (batch,). Multiply it by `state["unit"]` to get a return."""
    return remaining * value(network, torch.cat([obs, remaining[:, None]], dim=-1), action)


def update_q(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    next_value = compute_q(
        state["q_target"], batch["next_obs"], batch["next_remaining"], batch["next_action"]
    )
    target = losses.compute_bellman_target(batch, next_value, hyper["gamma"])

    def compute_loss(network: Params) -> tuple[Tensor, Metrics]:
        q = compute_q(network, batch["obs"], batch["remaining"], batch["action"])
        loss = (q - target).square().mean()
        return loss, {"fqe_loss": loss, "q": q.mean() * state["unit"][0]}

    changes, metrics = descend(state, "q", compute_loss, hyper["critic_lr"])
    return changes | follow(state | changes, "q", *state["tau"]), metrics
