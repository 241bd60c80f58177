"""EDAC (An, Moon, Kim and Song, 2021): soft actor-critic with a diversified critic ensemble.

With η = 0 it is SAC-N. The actor's and the critics' losses are both evaluated at the weights from
before the step. `value` computes Q(s, a).
"""

from functools import partial

from torch import Tensor

from offsweep.algorithms import losses, sac
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, compute_q_and_gradient, value
from offsweep.algorithms.optim import descend, follow, get_multiplier


def build_edac_learner(task: Task) -> Learner:
    state = sac.init_sac_state(task, critic_count=task.settings["members"])
    update = partial(update_networks, diversify=task.settings["eta"] > 0)
    return Learner(state, task.data, [(1, update)], noise=2 * task.action_dim)


def compute_gradient_similarity(gradients: Tensor) -> Tensor:
    """Return mean Σᵢ≠ⱼ cos(gᵢ, gⱼ) / (N − 1), for `gradients` of shape (N, batch, action_dim)."""
    directions = gradients / losses.compute_safe_norm(gradients).unsqueeze(-1)
    # Σᵢ≠ⱼ uᵢ · uⱼ = ‖Σᵢ uᵢ‖² − Σᵢ ‖uᵢ‖², which needs no N × N matrix.
    similarity = directions.sum(0).square().sum(-1) - directions.square().sum((0, -1))
    return similarity.mean() / (len(gradients) - 1)


def update_networks(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters, *, diversify: bool
) -> tuple[State, Metrics]:
    obs, next_obs = batch["obs"], batch["next_obs"]
    actor_noise, target_noise = noise.chunk(2, dim=-1)
    next_policy = sac.compute_policy(state["actor"], state["log_std_head"], next_obs)
    next_action, next_log_prob = next_policy.sample(target_noise)
    next_q = value(state["critic_target"], next_obs, next_action).amin(0)
    next_value = next_q - get_multiplier(state) * next_log_prob
    target = losses.compute_bellman_target(batch, next_value, hyper["gamma"])

    def compute_critic_loss(critics: Params) -> tuple[Tensor, Metrics]:
        if not diversify:
            return losses.critic_loss(critics, batch, target)
        q, gradients = compute_q_and_gradient(critics, obs, batch["action"])
        penalty = compute_gradient_similarity(gradients[..., obs.shape[-1] :].to(q.dtype))
        td_loss, metrics = losses.compute_td_loss(q, target)
        return td_loss + hyper["eta"] * penalty, metrics | {"penalty": penalty}

    changes, metrics = descend(state, "critic", compute_critic_loss, hyper["critic_lr"])
    changes |= follow(state | changes, "critic", hyper["tau"])
    actor_changes, actor_metrics = sac.update_policy(
        state,
        obs,
        actor_noise,
        hyper,
        lambda _, action: value(state["critic"], obs, action).amin(0),
    )
    return changes | actor_changes, metrics | actor_metrics
