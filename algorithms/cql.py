"""CQL (Kumar, Zhou, Tucker and Levine, 2020): soft actor-critic with a conservative critic.

This is CQL(H) with a fixed weight. The actor's and the critics' losses are both evaluated at the
weights from before the step. `value` computes Q(s, a).
"""

import math

import torch
from torch import Tensor

from offsweep.algorithms import losses, sac
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, value
from offsweep.algorithms.optim import descend, follow

PROPOSAL_COUNT = 3  # the uniform distribution, π(· | s) and π(· | s′)
# Larger chunks leave the CPU cache, and smaller ones take longer to compile.
SAMPLES_PER_CHUNK = 5


def build_cql_learner(task: Task) -> Learner:
    # One action for the actor's loss, one for the target, and the penalty's.
    action_count = 2 + PROPOSAL_COUNT * task.settings["action_samples"]
    state = sac.init_sac_state(task, critic_count=2)
    return Learner(state, task.data, [(1, update_networks)], action_count * task.action_dim)


def update_networks(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    obs, dataset_action = batch["obs"], batch["action"]
    action_noise = noise.unflatten(-1, (-1, dataset_action.shape[-1])).transpose(0, 1)
    actor_noise, target_noise, penalty_noise = action_noise[0], action_noise[1], action_noise[2:]

    def compute_actor_objective(policy: sac.TanhGaussian, action: Tensor) -> Tensor:
        q = value(state["critic"], obs, action).amin(0)
        is_warming_up = hyper["step"] <= hyper["warmup_steps"]
        return torch.where(is_warming_up, policy.compute_log_prob(dataset_action), q)

    policy = sac.compute_policy(state["actor"], state["log_std_head"], obs)
    next_policy = sac.compute_policy(state["actor"], state["log_std_head"], batch["next_obs"])
    next_action, _ = next_policy.sample(target_noise)
    target = losses.td_target(state["critic_target"], batch, next_action, hyper["gamma"])
    actions, log_densities = sample_proposals(policy, next_policy, penalty_noise)

    def compute_critic_loss(critics: Params) -> tuple[Tensor, Metrics]:
        q = value(critics, obs, dataset_action)
        chunks = actions.split(SAMPLES_PER_CHUNK)
        sampled_q = torch.cat([_evaluate_samples(critics, obs, chunk) for chunk in chunks], dim=1)
        # An importance-sampled log ∫ exp Q(s, a) da, minus Q at the dataset's action.
        penalty = ((sampled_q - log_densities).logsumexp(1) - q).mean(-1).sum()
        td_loss, metrics = losses.compute_td_loss(q, target)
        return td_loss + hyper["conservative_weight"] * penalty, metrics | {"penalty": penalty}

    changes, metrics = descend(state, "critic", compute_critic_loss, hyper["critic_lr"])
    changes |= follow(state | changes, "critic", hyper["tau"])
    actor_changes, actor_metrics = sac.update_policy(
        state, obs, actor_noise, hyper, compute_actor_objective
    )
    return changes | actor_changes, metrics | actor_metrics


def sample_proposals(
    policy: sac.TanhGaussian, next_policy: sac.TanhGaussian, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Return actions with the shape of `noise`, (samples, batch, action_dim), and log-densities."""
    uniform_noise, policy_noise, next_policy_noise = noise.chunk(PROPOSAL_COUNT)
    uniform_action = torch.erf(uniform_noise / math.sqrt(2))  # 2 Φ(noise) − 1
    uniform_log_density = torch.full_like(uniform_action[..., 0], -noise.shape[-1] * math.log(2))
    actions, log_densities = zip(
        (uniform_action, uniform_log_density),
        policy.sample(policy_noise),
        next_policy.sample(next_policy_noise),
        strict=True,
    )
    return torch.cat(actions), torch.cat(log_densities)


def _evaluate_samples(critics: Params, obs: Tensor, actions: Tensor) -> Tensor:
    """Return Q, (critic_count, samples, batch), for `actions` of shape (samples, batch, dim)."""
    q = value(critics, obs.repeat(len(actions), 1), actions.flatten(0, 1))
    return torch.unflatten(q, -1, actions.shape[:2])
