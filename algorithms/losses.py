"""Loss functions and Bellman targets. `value` computes Q(s, a), not V(s)."""

from torch import Tensor

from offsweep.algorithms.learner import Batch, Hyperparameters, Metrics
from offsweep.algorithms.networks import (
    Params,
    act,
    compute_q_and_gradient,
    get_first_critic,
    value,
)


def compute_safe_norm(x: Tensor) -> Tensor:
    """Return ‖x‖₂ over the last axis. Its gradient at zero is zero, not NaN."""
    return x.square().sum(-1).clamp_min(1e-24).sqrt()


def compute_bc_loss(actor: Params, batch: Batch, is_squared: bool) -> tuple[Tensor, Metrics]:
    """Return the mean squared error of π(s) if `is_squared`, and otherwise mean ‖a − π(s)‖₂."""
    error = batch["action"] - act(actor, batch["obs"])
    loss = error.square().mean() if is_squared else compute_safe_norm(error).mean()
    return loss, {"clone_loss": loss}


def compute_bellman_target(batch: Batch, next_value: Tensor, gamma: Tensor) -> Tensor:
    """Return r + γ (1 − terminal) · `next_value`."""
    return batch["reward"] + gamma * (1 - batch["terminal"]) * next_value


def td_target(targets: Params, batch: Batch, next_action: Tensor, gamma: Tensor) -> Tensor:
    """Compute the clipped double-Q target y = r + γ (1 − terminal) minᵢ Qᵢᵗᵃʳᵍᵉᵗ(s′, a′).

    Args:
        targets: The stacked target critics.
        batch: Transitions, with the columns `next_obs`, `reward` and `terminal`.
        next_action: a′, (batch, action_dim).
        gamma: The discount factor, a scalar.

    Returns:
        y, with shape (batch,).
    """
    next_value = value(targets, batch["next_obs"], next_action).amin(0)
    return compute_bellman_target(batch, next_value, gamma)


def critic_loss(
    critics: Params, batch: Batch, target: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Metrics]:
    """Compute Σᵢ mean (Qᵢ(s, a) − y)², plus an optional gradient penalty.

    Args:
        critics: The stacked critics.
        batch: Transitions, with the columns `obs` and `action`.
        target: y, with shape (batch,).
        beta: The scalar weight of the gradient penalty, or None for no penalty.

    Returns:
        The scalar loss, and the metrics `td_loss`, `q` and, if `beta` is given, `penalty`.
    """
    if beta is None:
        return compute_td_loss(value(critics, batch["obs"], batch["action"]), target)
    q, penalty = compute_q_and_penalty(critics, batch["obs"], batch["action"])
    td_loss, metrics = compute_td_loss(q, target)
    return td_loss + beta * penalty, metrics | {"penalty": penalty}


def compute_td_loss(q: Tensor, target: Tensor) -> tuple[Tensor, Metrics]:
    """Return Σᵢ mean (Qᵢ − y)², for `q` of shape (critic_count, batch)."""
    td_loss = (q - target).square().mean(-1).sum()
    return td_loss, {"td_loss": td_loss, "q": q.mean()}


def compute_q_and_penalty(critics: Params, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Return Qᵢ(s, a), and the penalty Σᵢ mean(‖∇ₛQᵢ‖₂ / obs_dim + ‖∇ₐQᵢ‖₂ / action_dim)."""
    obs_dim, action_dim = obs.shape[-1], action.shape[-1]
    q, gradient = compute_q_and_gradient(critics, obs, action)
    obs_gradient, action_gradient = gradient.to(q.dtype).split([obs_dim, action_dim], dim=-1)
    obs_penalty = compute_safe_norm(obs_gradient) / obs_dim
    action_penalty = compute_safe_norm(action_gradient) / action_dim
    return q, (obs_penalty + action_penalty).mean(-1).sum()


def compute_td3_actor_loss(actor: Params, critics: Params, batch: Batch) -> tuple[Tensor, Metrics]:
    """Return −mean Q₁(s, π(s))."""
    loss = -value(get_first_critic(critics), batch["obs"], act(actor, batch["obs"])).mean()
    return loss, {"actor_loss": loss}


def compute_td3_bc_actor_loss(
    actor: Params, critics: Params, batch: Batch, hyper: Hyperparameters
) -> tuple[Tensor, Metrics]:
    """Return −λ · mean Q₁(s, π(s)) + BC, with λ = α / mean |Q₁| held constant.

    With `actor_loss: reference`, |Q₁| is evaluated at π(s) and BC, the squared error of π(s), is
    averaged over the action dimensions, as in the authors' code. With `printed`, |Q₁| is evaluated
    at the dataset action and BC is summed over the dimensions, as in the paper's equations.
    """
    action = act(actor, batch["obs"])
    q = value(get_first_critic(critics), batch["obs"], action)
    squared_error = (action - batch["action"]).square()
    if hyper["actor_loss"] == "reference":
        normalising_q = q
        bc_loss = squared_error.mean()
    else:
        normalising_q = value(get_first_critic(critics), batch["obs"], batch["action"])
        bc_loss = squared_error.sum(-1).mean()
    q_weight = hyper["alpha"] / normalising_q.abs().mean().detach()
    loss = bc_loss - q_weight * q.mean()
    return loss, {"actor_loss": loss, "bc_loss": bc_loss}
