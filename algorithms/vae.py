"""A conditional VAE of the behaviour policy, which can represent multimodal actions."""

import torch
from torch import Tensor

from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, apply_mlp
from offsweep.algorithms.optim import descend, trainable

# The values in the reference implementations of BCQ and BEAR.
LATENTS_PER_ACTION_DIM = 2
KL_WEIGHT, LATENT_CLIP, LOG_STD_BOUNDS = 0.5, 0.5, (-4, 15)


def build_vae_learner(task: Task) -> Learner:
    latent_dim = LATENTS_PER_ACTION_DIM * task.action_dim
    encoder = task.create_mlp("actor", task.obs_dim + task.action_dim, 2 * latent_dim)
    decoder = task.create_mlp("actor", task.obs_dim + latent_dim, task.action_dim)
    state = trainable("encoder", encoder) | trainable("decoder", decoder)
    schedule = [(1, update_vae)]  # (period in steps, update)
    return Learner(state, task.select_columns("obs", "action"), schedule, noise=latent_dim)


def sample_actions(decoder: Params, obs: Tensor, noise: Tensor) -> Tensor:
    """Return pre-tanh actions, (samples, batch, action_dim), with `noise` as the latents."""
    latent = noise.clamp(-LATENT_CLIP, LATENT_CLIP)
    return apply_mlp(decoder, torch.cat([obs.expand(len(noise), -1, -1), latent], dim=-1))


def update_vae(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    obs, action = batch["obs"], batch["action"]

    def compute_loss(encoder: Params, decoder: Params) -> tuple[Tensor, Metrics]:
        mean, log_std = apply_mlp(encoder, torch.cat([obs, action], dim=-1)).chunk(2, dim=-1)
        log_std = log_std.clamp(*LOG_STD_BOUNDS)
        std = log_std.exp()
        reconstruction = apply_mlp(decoder, torch.cat([obs, mean + std * noise], dim=-1)).tanh()
        kl = ((mean**2 + std**2 - 1) / 2 - log_std).mean()
        loss = (reconstruction - action).square().mean() + KL_WEIGHT * kl
        return loss, {"vae_loss": loss}

    return descend(state, ["encoder", "decoder"], compute_loss, hyper["vae_lr"])
