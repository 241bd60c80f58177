"""An actor-critic regularised by an f-divergence to a prior, as in BRAC (Wu et al., 2019).

As a `constraint`, a Lagrange multiplier bounds the actor's divergence by ε. As a `penalty`, the
divergence has a fixed weight, and is also subtracted in the critic's target. Only a penalty has
the setting `weight`. The actor π and the prior are Gaussians with the same standard deviation,
`state["spread"]`. `value` computes Q(s, a), not V(s).
"""

import math
from functools import partial

import torch
from torch import Tensor

from offsweep.algorithms import losses
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, act, get_first_critic, value
from offsweep.algorithms.optim import (
    descend,
    follow,
    get_multiplier,
    init_multiplier,
    trainable,
    update_multiplier,
    with_target,
)

# χ² = exp(d²) − 1, where d is the distance between the means in standard deviations. Above this d²,
# χ² is extrapolated linearly in d², so that no single observation dominates a batch.
CHI2_LINEAR_THRESHOLD = 5.0
# Total variation is concave in d, so a bound on its mean lets π move arbitrarily far in a few
# states. `tv_barrier` adds a quadratic term above this d.
TV_BARRIER_THRESHOLD = 1.0


def compute_divergence(kind: str, mean: Tensor, prior_mean: Tensor, std: Tensor) -> Tensor:
    """Return E_prior[f(π / prior)] for two Gaussians that share `std`.

    `kind` is kl, chi2, tv or tv_barrier.
    """
    distance = losses.compute_safe_norm((mean - prior_mean) / std)  # in standard deviations
    if kind == "kl":
        return distance**2 / 2
    if kind == "chi2":
        exponent = (distance**2).clamp_max(CHI2_LINEAR_THRESHOLD)
        return exponent.exp() * (1 + distance**2 - exponent) - 1
    total_variation = torch.erf(distance / math.sqrt(8))
    if kind == "tv":
        return total_variation
    return total_variation + (distance - TV_BARRIER_THRESHOLD).relu() ** 2 / 2


def build_divergence_learner(task: Task) -> Learner:
    """Use the fitted behaviour policy as the prior, and as π's initial mean and fixed std."""
    behaviour = task.parents["behaviour"]
    state = trainable("actor", behaviour["actor"]) | with_target("critic", task.new_critics())
    state |= {"prior": behaviour["actor"], "spread": behaviour["spread"]}
    if "weight" not in task.settings:
        state |= init_multiplier()
    schedule = [(1, update_critic), (task.settings["target_every"], update_actor)]
    return Learner(state, task.data, schedule, noise=task.action_dim)


def update_critic(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    next_obs, [std] = batch["next_obs"], state["spread"]
    mean = act(state["actor"], next_obs)
    next_action = (mean + std * noise).clamp(-1, 1)
    next_value = value(state["critic_target"], next_obs, next_action).amin(0)
    if "weight" in hyper:
        divergence = compute_divergence(hyper["f"], mean, act(state["prior"], next_obs), std)
        next_value = next_value - hyper["weight"] * divergence
    target = losses.compute_bellman_target(batch, next_value, hyper["gamma"])
    loss = partial(losses.critic_loss, batch=batch, target=target)
    return descend(state, "critic", loss, hyper["critic_lr"])


def update_actor(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    obs, [std] = batch["obs"], state["spread"]
    prior_mean = act(state["prior"], obs)
    is_penalty = "weight" in hyper
    weight = hyper["weight"] if is_penalty else get_multiplier(state)

    def compute_loss(actor: Params) -> tuple[Tensor, Metrics]:
        mean = act(actor, obs)
        q = value(get_first_critic(state["critic"]), obs, (mean + std * noise).clamp(-1, 1)).mean()
        divergence = compute_divergence(hyper["f"], mean, prior_mean, std).mean()
        return weight * divergence - q, {"divergence": divergence}

    changes, metrics = descend(state, "actor", compute_loss, hyper["actor_lr"])
    changes |= follow(state, "critic", hyper["tau"])  # the Polyak update of `critic_target`
    if is_penalty:
        return changes, metrics
    # Clipped, since one spike would inflate Adam's second moment for thousands of updates.
    violation = (metrics["divergence"] / hyper["epsilon"] - 1).clamp_max(1)
    dual_changes, dual_metrics = update_multiplier(state, violation, hyper["dual_lr"])
    return changes | dual_changes, metrics | dual_metrics
