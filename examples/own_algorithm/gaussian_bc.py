"""A Gaussian policy that maximises Q plus the dataset's log-likelihood, with LayerNorm networks."""

from functools import partial

import torch
from torch import nn

from offsweep.algorithms import losses
from offsweep.algorithms.bootstrapping import Bootstrapping
from offsweep.algorithms.learner import Learner
from offsweep.algorithms.networks import act, call_module, value
from offsweep.algorithms.optim import descend, follow, trainable, with_target


def create_trunk(input_dim, hidden):
    layers = []
    for width in hidden:
        layers += [nn.Linear(input_dim, width), nn.LayerNorm(width), nn.ReLU()]
        input_dim = width
    return nn.Sequential(*layers)


class Actor(nn.Module):
    def __init__(self, obs_dim, action_dim, hidden):
        super().__init__()
        self.trunk = create_trunk(obs_dim, hidden)
        self.head = nn.Linear(hidden[-1], 2 * action_dim)

    def forward(self, obs):
        mean, log_std = self.head(self.trunk(obs)).chunk(2, dim=-1)
        return mean.tanh(), log_std.clamp(-3, 0)  # the first output is the deterministic action


class Critic(nn.Module):
    def __init__(self, obs_dim, action_dim, hidden):
        super().__init__()
        self.trunk = create_trunk(obs_dim + action_dim, hidden)
        self.head = nn.Linear(hidden[-1], 1)

    def forward(self, obs, action):
        return self.head(self.trunk(torch.cat([obs, action], dim=-1)))


class GaussianBC(Bootstrapping):
    alpha: float = 50.0

    def stages(self):
        uses = ["actor_lr", "critic_lr", "gamma", "tau", "alpha"]
        metrics = ["td_loss", "q", "log_likelihood"]
        return self.stage("gaussian_bc", "gaussian_bc:build_learner", uses=uses, metrics=metrics)


def build_learner(task):
    hidden = task.settings["hidden"]
    state = trainable("actor", task.new_actor(partial(Actor, hidden=hidden)))
    state |= with_target("critic", task.new_critics(2, partial(Critic, hidden=hidden)))
    return Learner(state, task.data, [(1, update_critic), (1, update_actor)], noise=task.action_dim)


def update_critic(state, batch, noise, hyper):
    next_action = act(state["actor"], batch["next_obs"])
    target = losses.td_target(state["critic_target"], batch, next_action, hyper["gamma"])
    loss = partial(losses.critic_loss, batch=batch, target=target)
    return descend(state, "critic", loss, hyper["critic_lr"])


def update_actor(state, batch, noise, hyper):
    def compute_loss(actor):
        mean, log_std = call_module(actor, batch["obs"])
        sample = (mean + log_std.exp() * noise).clamp(-1, 1)
        q = value(state["critic"], batch["obs"], sample).amin(0)
        z = (batch["action"] - mean) / log_std.exp()
        log_likelihood = (-z.square() / 2 - log_std).mean()
        q_weight = hyper["alpha"] * hyper["step"] / hyper["steps"]  # rises from 0 to alpha
        loss = -log_likelihood - q_weight * q.mean() / q.abs().mean().detach()
        return loss, {"log_likelihood": log_likelihood}

    changes, metrics = descend(state, "actor", compute_loss, hyper["actor_lr"])
    return changes | follow(state, "critic", hyper["tau"]), metrics
