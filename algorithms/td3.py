"""TD3 (Fujimoto, van Hoof and Meger, 2018), which also trains the data collection policies."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from offsweep.algorithms import losses
from offsweep.algorithms.learner import (
    Batch,
    Hyperparameters,
    Learner,
    Metrics,
    State,
    Task,
    Update,
)
from offsweep.algorithms.networks import Params, act
from offsweep.algorithms.optim import descend, follow, with_target


def compute_smoothed_target_action(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> Tensor:
    """Return the target actor's action at s′ plus clipped noise, clipped to [−1, 1].

    `noise` is standard normal, of shape (batch, action_dim).
    """
    noise_clip = hyper["noise_clip"]
    clipped_noise = torch.clamp(hyper["policy_noise"] * noise, -noise_clip, noise_clip)
    return (act(state["actor_target"], batch["next_obs"]) + clipped_noise).clamp(-1, 1)


def update_critic(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    next_action = compute_smoothed_target_action(state, batch, noise, hyper)
    target = losses.td_target(state["critic_target"], batch, next_action, hyper["gamma"])
    loss = partial(losses.critic_loss, batch=batch, target=target)
    return descend(state, "critic", loss, hyper["critic_lr"])


def update_actor(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    loss = partial(losses.compute_td3_actor_loss, critics=state["critic"], batch=batch)
    return update_actor_and_targets(state, loss, hyper)


def update_actor_and_targets(
    state: State, loss: Callable[[Params], tuple[Tensor, Metrics]], hyper: Hyperparameters
) -> tuple[State, Metrics]:
    """Apply TD3's delayed update: one actor step on `loss`, then both Polyak target updates."""
    changes, metrics = descend(state, "actor", loss, hyper["actor_lr"])
    changes |= follow(state | changes, "actor", hyper["tau"])
    changes |= follow(state, "critic", hyper["tau"])
    return changes, metrics


def build_td3_learner(
    task: Task,
    actor_update: Update = update_actor,
    critic_update: Update = update_critic,
    critic_count: int = 2,
) -> Learner:
    """Build a TD3 learner. Variants pass their own updates and number of critics."""
    state = with_target("actor", task.new_actor())
    state |= with_target("critic", task.new_critics(critic_count))
    # (period in steps, update); `target_every` is TD3's policy delay
    schedule = [(1, critic_update), (task.settings["target_every"], actor_update)]
    return Learner(state, task.data, schedule, noise=task.action_dim)
