"""The behaviour policy's state-value function V, fitted by TD(λ)."""

import torch
from torch import Tensor

from offsweep.algorithms import episodes, losses
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, compute_state_value
from offsweep.algorithms.optim import descend, trainable


def build_value_learner(task: Task) -> Learner:
    """Build a learner whose batch rows are segments: up to `stretch` steps of one episode.

    The column `path` holds a segment's observations, and `valid` is 0 on its padding. See
    `episodes.split_into_segments`.
    """
    data = episodes.split_into_segments(task, task.settings["stretch"])
    del data["action"]
    return Learner(trainable("value", task.new_value()), data, [(1, update_value)])


def compute_td_errors(path_values: Tensor, batch: Batch, gamma: Tensor) -> Tensor:
    """Return δₜ = rₜ + γ V(sₜ₊₁) − V(sₜ), (batch, steps), from V of shape (batch, steps + 1)."""
    target = losses.compute_bellman_target(batch, path_values[:, 1:], gamma)
    return (target - path_values[:, :-1]) * batch["valid"]


def update_value(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    valid = batch["valid"]
    timesteps = torch.arange(valid.shape[1], device=valid.device)
    # (steps, steps): entry [k, t] is (γλ)ᵏ⁻ᵗ for k ≥ t, the weight of δₖ in the λ-return at t.
    delays = (timesteps[:, None] - timesteps).abs()
    decays = ((hyper["gamma"] * hyper["td_lambda"]) ** delays).tril()

    def compute_loss(network: Params) -> tuple[Tensor, Metrics]:
        path_values = compute_state_value(network, batch["path"])
        v = path_values[:, :-1]
        td_errors = compute_td_errors(path_values, batch, hyper["gamma"])
        lambda_returns = (v + (td_errors[:, :, None] * decays).sum(1)).detach()
        loss = (valid * (v - lambda_returns).square()).sum() / valid.sum()
        return loss, {"value_loss": loss, "v": (valid * v).sum() / valid.sum()}

    return descend(state, "value", compute_loss, hyper["critic_lr"])
