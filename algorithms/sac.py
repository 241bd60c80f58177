"""The tanh-Gaussian actor and the entropy tuning of soft actor-critic, for CQL and EDAC.

The state entry `actor` outputs the Gaussian's mean, so its tanh is the evaluated action. The entry
`log_std_head` is a second output layer on the actor's last hidden layer. The Lagrange multiplier
is the entropy's weight, α.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from offsweep.algorithms.learner import Hyperparameters, Metrics, State, Task
from offsweep.algorithms.mlp import ACTOR_OUTPUT_BOUND, CRITIC_OUTPUT_BOUND
from offsweep.algorithms.networks import Params, compute_pre_tanh_action, init_mlp, replace_params
from offsweep.algorithms.optim import (
    descend,
    get_multiplier,
    init_multiplier,
    trainable,
    update_multiplier,
    with_target,
)

# The values in rlkit, on which the code of CQL's and EDAC's authors is built.
LOG_STD_BOUNDS, TANH_EPSILON = (-5, 2), 1e-6


class TanhGaussian(NamedTuple):
    """The distribution of tanh(x), for x ~ N(mean, exp(log_std)²). Fields: (batch, action_dim)."""

    mean: Tensor
    log_std: Tensor

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions with the shape of the standard normal `noise`, and their log-densities."""
        action = (self.mean + self.log_std.exp() * noise).tanh()
        return action, self._compute_log_density(noise, action)

    def compute_log_prob(self, action: Tensor) -> Tensor:
        """Return the log-density of `action`, which may lie on the bounds."""
        odds = (1 + action).clamp_min(TANH_EPSILON) / (1 - action).clamp_min(TANH_EPSILON)
        return self._compute_log_density((odds.log() / 2 - self.mean) / self.log_std.exp(), action)

    def _compute_log_density(self, z: Tensor, action: Tensor) -> Tensor:
        log_density = -(z**2) / 2 - self.log_std - math.log(2 * math.pi) / 2
        return (log_density - (1 - action**2 + TANH_EPSILON).log()).sum(-1)


def init_sac_state(task: Task, critic_count: int) -> State:
    actor = task.new_actor(output_bound=ACTOR_OUTPUT_BOUND)
    head_sizes = task.settings["hidden"][-1], task.action_dim
    log_std_head = init_mlp(task.rng, head_sizes, output_bound=ACTOR_OUTPUT_BOUND)
    critics = task.new_critics(critic_count, output_bound=CRITIC_OUTPUT_BOUND)
    state = trainable("actor", actor) | trainable("log_std_head", log_std_head)
    return state | with_target("critic", critics) | init_multiplier()


def compute_policy(actor: Params, log_std_head: Params, obs: Tensor) -> TanhGaussian:
    """Return π(· | s), from one forward pass with the two output layers concatenated."""
    output_layer = [torch.cat(pair, dim=-1) for pair in zip(actor[-2:], log_std_head, strict=True)]
    output = compute_pre_tanh_action(replace_params(actor, [*actor[:-2], *output_layer]), obs)
    mean, log_std = output.chunk(2, dim=-1)
    return TanhGaussian(mean, log_std.clamp(*LOG_STD_BOUNDS))


def update_policy(
    state: State,
    obs: Tensor,
    noise: Tensor,
    hyper: Hyperparameters,
    compute_objective: Callable[[TanhGaussian, Tensor], Tensor],
) -> tuple[State, Metrics]:
    """Minimise α log π(a | s) − objective for a ~ π, and tune α towards an entropy of −action_dim.

    `compute_objective` maps π and the sampled actions to a (batch,) tensor, such as Q(s, a).
    """

    def compute_loss(actor: Params, log_std_head: Params) -> tuple[Tensor, Metrics]:
        policy = compute_policy(actor, log_std_head, obs)
        action, log_prob = policy.sample(noise)
        loss = (get_multiplier(state) * log_prob - compute_objective(policy, action)).mean()
        return loss, {"actor_loss": loss, "entropy": -log_prob.mean()}

    changes, metrics = descend(state, ["actor", "log_std_head"], compute_loss, hyper["actor_lr"])
    target_entropy = -noise.shape[-1]
    violation = target_entropy - metrics["entropy"]
    dual_changes, dual_metrics = update_multiplier(state, violation, hyper["actor_lr"])
    return changes | dual_changes, metrics | dual_metrics
