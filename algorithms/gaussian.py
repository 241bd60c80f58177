"""Gaussian policies: the actor's action plus Gaussian noise, clipped to [−1, 1].

`state["spread"]` is the noise's standard deviation per action dimension. Evaluation and export use
only the mean action.
"""

import math

import torch
from torch import Tensor

from offsweep.algorithms.learner import (
    CLIPPED_ACTION_THRESHOLD,
    Batch,
    Hyperparameters,
    Learner,
    Metrics,
    State,
    Task,
)
from offsweep.algorithms.networks import Params, act
from offsweep.algorithms.optim import descend, trainable

MIN_STD = 0.01
VARIANCE_UPDATE_RATE = 0.01


def build_behaviour_learner(task: Task) -> Learner:
    """Build a learner that fits the behaviour policy π_β by maximum likelihood."""
    return build_weighted_bc_learner(task, torch.ones_like(task.data["reward"]))


def build_weighted_bc_learner(task: Task, weights: Tensor) -> Learner:
    """Build a learner that maximises the mean of weight · log π(a | s), with one weight per row."""
    state = trainable("actor", task.new_actor()) | {"spread": [torch.ones(task.action_dim)]}
    data = task.select_columns("obs", "action") | {"weight": weights}
    return Learner(state, data, [(1, update_weighted_bc)])  # (period in steps, update)


def update_weighted_bc(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters, *, name: str = "actor"
) -> tuple[State, Metrics]:
    """Update the network `name`, which outputs the Gaussian's mean, by Adam, and update the std.

    The maximum-likelihood variance is the weighted mean squared error, so the variance is a moving
    average of that error, and needs no gradient.
    """
    [std], weight = state["spread"], batch["weight"][:, None]

    def compute_loss(actor: Params) -> tuple[Tensor, Metrics]:
        weighted_mse = (weight * (batch["action"] - act(actor, batch["obs"])).square()).mean(0)
        return (weighted_mse / std**2).sum() / 2, {"weighted_mse": weighted_mse}

    changes, loss_metrics = descend(state, name, compute_loss, hyper["actor_lr"])
    batch_variance = loss_metrics["weighted_mse"] / (weight.mean() + 1e-8)
    variance = std**2 + VARIANCE_UPDATE_RATE * (batch_variance - std**2)
    new_std = variance.sqrt().clamp_min(MIN_STD)
    return changes | {"spread": [new_std]}, {"spread": new_std.mean(), "weight": weight.mean()}


def compute_log_prob(action: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Return log π(a | s), summed over the last axis.

    A coordinate at ±1 gets the probability mass of the Gaussian tail that is clipped to it.
    """
    z = (action - mean) / std
    log_density = -(z**2) / 2 - std.log() - math.log(2 * math.pi) / 2
    tail_z = (z * action.sign()).clamp_max(12)  # clamped so that erfc does not underflow in fp32
    log_tail_mass = (torch.erfc(tail_z / math.sqrt(2)) / 2).log()
    return torch.where(action.abs() >= CLIPPED_ACTION_THRESHOLD, log_tail_mass, log_density).sum(-1)
