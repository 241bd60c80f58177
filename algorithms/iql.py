"""IQL (Kostrikov, Nair and Levine, 2021): Q-learning that evaluates only dataset actions.

The state entry `value` is the V network, whereas the function `value` computes Q(s, a). `follow` is
the Polyak update of a target network.
"""

from functools import partial

import torch
from torch import Tensor

from offsweep.algorithms import gaussian, losses
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, compute_state_value, value
from offsweep.algorithms.optim import descend, follow, trainable, with_target


def build_expectile_learner(task: Task) -> Learner:
    """Fit V to an upper expectile of Q over the dataset actions, and Q to r + γ V(s′)."""
    state = trainable("value", task.new_value()) | with_target("critic", task.new_critics())
    return Learner(state, task.data, [(1, update_value_and_critic)])


def build_actor_learner(task: Task) -> Learner:
    """Extract the policy by behaviour cloning with the weights exp((Q − V) / temperature)."""
    parent_state, settings = task.parents["expectiles"], task.settings

    def compute_min_q(critics: Params, obs: Tensor, action: Tensor) -> Tensor:
        return value(critics, obs, action).amin(0)

    q = task.compute_column(compute_min_q, parent_state["critic_target"], "obs", "action")
    advantages = q - task.compute_column(compute_state_value, parent_state["value"], "obs")
    weights = (advantages / settings["temperature"]).exp().clamp_max(settings["max_weight"])
    return gaussian.build_weighted_bc_learner(task, weights)


def update_value_and_critic(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    q = value(state["critic_target"], batch["obs"], batch["action"]).amin(0)

    def compute_value_loss(network: Params) -> tuple[Tensor, Metrics]:
        advantage = q - compute_state_value(network, batch["obs"])
        weight = torch.where(advantage > 0, hyper["expectile"], 1 - hyper["expectile"])
        loss = (weight * advantage**2).mean()
        return loss, {"value_loss": loss}

    value_changes, value_metrics = descend(state, "value", compute_value_loss, hyper["critic_lr"])
    next_value = compute_state_value(value_changes["value"], batch["next_obs"])
    target = losses.compute_bellman_target(batch, next_value, hyper["gamma"])
    td_loss = partial(losses.critic_loss, batch=batch, target=target)
    critic_changes, critic_metrics = descend(state, "critic", td_loss, hyper["critic_lr"])
    target_changes = follow(state | critic_changes, "critic", hyper["tau"])
    return value_changes | critic_changes | target_changes, value_metrics | critic_metrics
