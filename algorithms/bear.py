"""BEAR (Kumar, Fu, Tucker and Levine, 2019): a support constraint.

The maximum mean discrepancy (MMD) between the actions of π and those of a VAE of the behaviour
policy is limited to `epsilon`. `value` computes Q(s, a), not V(s).
"""

from functools import partial

import torch
from torch import Tensor

from offsweep.algorithms import losses, vae
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, compute_pre_tanh_action, replace_params, value
from offsweep.algorithms.optim import (
    descend,
    follow,
    get_multiplier,
    init_multiplier,
    trainable,
    update_multiplier,
    with_target,
)

INITIAL_LOG_STD = -3.0


def build_bear_learner(task: Task) -> Learner:
    """Initialise the actor from the VAE decoder at latent 0, instead of by a warm-up phase."""
    decoder, settings = task.parents["vae"]["decoder"], task.settings
    obs_input_weight = decoder[0][: task.obs_dim]  # omits the rows that multiply the latent
    state = trainable("actor", replace_params(decoder, [obs_input_weight, *decoder[1:]]))
    # `log_spread` is the log standard deviation of the pre-tanh action.
    state |= trainable("log_spread", [torch.full([task.action_dim], INITIAL_LOG_STD)])
    state |= with_target("critic", task.new_critics()) | {"decoder": decoder} | init_multiplier()
    # For each MMD sample, `update_actor` needs noise for one action of π and for one VAE latent.
    actor_sample_count = (1 + vae.LATENTS_PER_ACTION_DIM) * settings["mmd_samples"]
    noise_dim = max(settings["target_samples"], actor_sample_count) * task.action_dim
    return Learner(state, task.data, [(1, update_critic), (1, update_actor)], noise_dim)


def compute_mmd(policy_actions: Tensor, behaviour_actions: Tensor, kernel_width: Tensor) -> Tensor:
    """Return the Laplacian-kernel MMD, (batch,), of two (samples, batch, action_dim) tensors."""

    def average_kernel(x: Tensor, y: Tensor) -> Tensor:
        return (-(x[:, None] - y).abs().sum(-1) / (2 * kernel_width)).exp().mean((0, 1))

    squared_mmd = (
        average_kernel(policy_actions, policy_actions)
        + average_kernel(behaviour_actions, behaviour_actions)
        - 2 * average_kernel(policy_actions, behaviour_actions)
    )
    return (squared_mmd.clamp_min(0) + 1e-6).sqrt()


def update_critic(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    """Fit Q to the Bellman target with V(s′) = maxₖ (p · minᵢ Qᵢ + (1 − p) · maxᵢ Qᵢ)(s′, aₖ).

    p is `pessimism`, Qᵢ are the target critics, and aₖ are `target_samples` actions from π.
    """
    next_obs = batch["next_obs"]
    action_noise = _reshape_noise(noise, batch)[: hyper["target_samples"]]
    mean = compute_pre_tanh_action(state["actor"], next_obs)
    actions = (mean + state["log_spread"][0].exp() * action_noise).tanh()
    # One sample at a time, so that the activations stay in the CPU cache.
    q = torch.stack([value(state["critic_target"], next_obs, action) for action in actions], dim=1)
    mixed_q = hyper["pessimism"] * q.amin(0) + (1 - hyper["pessimism"]) * q.amax(0)
    target = losses.compute_bellman_target(batch, mixed_q.amax(0), hyper["gamma"])
    loss = partial(losses.critic_loss, batch=batch, target=target)
    return descend(state, "critic", loss, hyper["critic_lr"])


def update_actor(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    """Maximise Q subject to MMD ≤ ε. As in the authors' code, the MMD compares pre-tanh actions."""
    obs = batch["obs"]
    noise_blocks = _reshape_noise(noise, batch).split(hyper["mmd_samples"])
    action_noise, *latent_noise = noise_blocks[: 1 + vae.LATENTS_PER_ACTION_DIM]
    behaviour_actions = vae.sample_actions(state["decoder"], obs, torch.cat(latent_noise, dim=-1))

    def compute_loss(actor: Params, log_std: Params) -> tuple[Tensor, Metrics]:
        policy_actions = compute_pre_tanh_action(actor, obs) + log_std[0].exp() * action_noise
        q = value(state["critic"], obs, policy_actions[0].tanh()).amin(0).mean()
        mmd = compute_mmd(policy_actions, behaviour_actions, hyper["kernel_width"]).mean()
        return get_multiplier(state) * mmd - q, {"mmd": mmd}

    changes, metrics = descend(state, ["actor", "log_spread"], compute_loss, hyper["actor_lr"])
    violation = metrics["mmd"] - hyper["epsilon"]
    dual_changes, dual_metrics = update_multiplier(state, violation, hyper["dual_lr"])
    # `follow` is the Polyak update of `critic_target`.
    return changes | dual_changes | follow(state, "critic", hyper["tau"]), metrics | dual_metrics


def _reshape_noise(noise: Tensor, batch: Batch) -> Tensor:
    """Return `noise` with shape (samples, batch, action_dim)."""
    return noise.reshape(-1, *batch["action"].shape)
