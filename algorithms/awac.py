"""AWAC (Nair, Gupta, Dalal and Levine, 2020): advantage-weighted BC, with a critic of π itself.

π is a Gaussian about the actor's action. The state entry `log_std` does not depend on the
observation. `value` computes Q(s, a).
"""

import math
from functools import partial

import torch
from torch import Tensor

from offsweep.algorithms import losses
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, act, value
from offsweep.algorithms.optim import descend, follow, trainable, with_target

# The values in the authors' code.
INITIAL_LOG_STD, LOG_STD_BOUNDS = -3.0, (-6, 0)


def build_awac_learner(task: Task) -> Learner:
    state = trainable("actor", task.new_actor()) | with_target("critic", task.new_critics())
    state |= trainable("log_std", [torch.full([task.action_dim], INITIAL_LOG_STD)])
    schedule = [(1, update_critic), (1, update_actor)]
    return Learner(state, task.data, schedule, noise=2 * task.action_dim)


def update_critic(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    target_noise, _ = noise.chunk(2, dim=-1)
    next_action = _add_noise(act(state["actor"], batch["next_obs"]), state, target_noise)
    target = losses.td_target(state["critic_target"], batch, next_action, hyper["gamma"])
    loss = partial(losses.critic_loss, batch=batch, target=target)
    return descend(state, "critic", loss, hyper["critic_lr"])


def update_actor(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    """Maximise exp(A / temperature) · log π(a | s), with A = Q(s, a) − Q(s, a sample of π)."""
    obs, dataset_action = batch["obs"], batch["action"]
    _, baseline_noise = noise.chunk(2, dim=-1)

    def compute_loss(actor: Params, log_std_params: Params) -> tuple[Tensor, Metrics]:
        mean, log_std = act(actor, obs), log_std_params[0].clamp(*LOG_STD_BOUNDS)
        sampled_action = _add_noise(mean.detach(), state, baseline_noise)
        advantage = value(state["critic"], obs, dataset_action).amin(0)
        advantage = advantage - value(state["critic"], obs, sampled_action).amin(0)
        weight = (advantage / hyper["temperature"]).exp().clamp_max(hyper["max_weight"])
        z = (dataset_action - mean) / log_std.exp()
        log_prob = (-(z**2) / 2 - log_std - math.log(2 * math.pi) / 2).sum(-1)
        loss = -(weight * log_prob).mean()
        return loss, {"actor_loss": loss, "weight": weight.mean()}

    changes, metrics = descend(state, ["actor", "log_std"], compute_loss, hyper["actor_lr"])
    return changes | follow(state, "critic", hyper["tau"]), metrics


def _add_noise(mean: Tensor, state: State, noise: Tensor) -> Tensor:
    std = state["log_std"][0].clamp(*LOG_STD_BOUNDS).exp()
    return (mean + std * noise).clamp(-1, 1)
