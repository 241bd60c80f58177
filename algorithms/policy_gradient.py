"""Off-policy policy gradients (Levine, Kumar, Tucker and Fu, 2020, section 3).

Both methods initialise π from the fitted behaviour policy, and keep its standard deviation fixed.
With the setting `kl_weight`, they subtract a KL penalty to that policy, `state["prior"]`.
`state["spread"]` is the standard deviation, and the setting `stretch` is the length of a segment
(see `episodes.split_into_segments`). `state["value"]` is the V network, whereas the function
`value` computes Q(s, a).
"""

import torch
from torch import Tensor

from offsweep.algorithms import divergence, episodes, gaussian, values
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, act, compute_state_value, get_first_critic, value
from offsweep.algorithms.optim import descend, follow, trainable, with_target


def build_weighted_learner(task: Task) -> Learner:
    """Build the importance-weighted policy gradient, on n-step segments of the dataset."""
    assert task.log_probs is not None, "planning rejects a dataset without log_probs"
    data = episodes.split_into_segments(task, task.settings["stretch"], log_prob=task.log_probs)
    return Learner(_init_policy(task) | task.parents["value"], data, [(1, update_weighted_actor)])


def build_approximate_learner(task: Task) -> Learner:
    """Build the approximate policy gradient: dataset states, actions from π, and a critic of π."""
    state = _init_policy(task) | with_target("critic", task.new_critics())
    schedule = [
        (1, divergence.update_critic),
        (task.settings["target_every"], update_approximate_actor),
    ]
    return Learner(state, task.data, schedule, noise=task.action_dim)


def compute_weighted_objective(
    actor: Params, state: State, batch: Batch, hyper: Hyperparameters
) -> tuple[Tensor, Tensor]:
    """Return mean Σₜ γᵗ w₀:ₜ δₜ, and the importance weights w₀:ₜ with shape (batch, steps).

    δₜ is V's TD error, and w₀:ₜ is the product of the ratios π(a | s) / π_behaviour(a | s) over a
    segment's steps 0 to t, clipped at `max_weight`. For any V, the sum telescopes to π's return
    minus V(s₀). The sum's gradient is therefore the per-decision importance-weighted policy
    gradient, with V as the baseline.
    """
    mean = act(actor, batch["path"][:, :-1])
    log_probs = gaussian.compute_log_prob(batch["action"], mean, *state["spread"])
    log_ratios = (log_probs - batch["log_prob"]) * batch["valid"]
    weights = log_ratios.cumsum(1).minimum(hyper["max_weight"].log()).exp()
    path_values = compute_state_value(state["value"], batch["path"])
    td_errors = values.compute_td_errors(path_values, batch, hyper["gamma"])
    discounts = hyper["gamma"] ** torch.arange(td_errors.shape[1], device=td_errors.device)
    return (discounts * weights * td_errors).sum(1).mean(), weights


def compute_approximate_objective(
    actor: Params, state: State, obs: Tensor, noise: Tensor
) -> Tensor:
    """Return a surrogate with gradient mean ∇ log π(a | s) · (Q(s, a) − Q(s, π's mean)), a ~ π."""
    mean, [std] = act(actor, obs), state["spread"]
    actions = torch.cat([(mean + std * noise).clamp(-1, 1), mean]).detach()
    sampled_q, baseline_q = value(
        get_first_critic(state["critic"]), obs.repeat(2, 1), actions
    ).chunk(2)
    # For a = mean + std · noise, ∇ log π(a | s) is the gradient of mean · noise / std.
    return ((sampled_q - baseline_q) * (mean * noise / std).sum(-1)).mean()


def update_weighted_actor(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    def compute_loss(actor: Params) -> tuple[Tensor, Metrics]:
        objective, weights = compute_weighted_objective(actor, state, batch, hyper)
        # One observation per segment estimates the penalty of each of the segment's steps.
        penalty = batch["valid"].sum(1).mean() * _compute_penalty(
            actor, state, batch["path"][:, 0], hyper
        )
        return penalty - objective, {"gain": objective, "weight": weights.mean()}

    return descend(state, "actor", compute_loss, hyper["gradient_lr"])


def update_approximate_actor(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    def compute_loss(actor: Params) -> tuple[Tensor, Metrics]:
        objective = compute_approximate_objective(actor, state, batch["obs"], noise)
        return _compute_penalty(actor, state, batch["obs"], hyper) - objective, {}

    changes, _ = descend(state, "actor", compute_loss, hyper["gradient_lr"])
    return changes | follow(state, "critic", hyper["tau"]), {}


def _compute_penalty(
    actor: Params, state: State, obs: Tensor, hyper: Hyperparameters
) -> Tensor | float:
    """Return `kl_weight` · mean KL(π ‖ prior), or 0 without that setting."""
    if "kl_weight" not in hyper:
        return 0.0
    means = act(actor, obs), act(state["prior"], obs)
    kl_weight: Tensor = hyper["kl_weight"]
    return kl_weight * divergence.compute_divergence("kl", *means, *state["spread"]).mean()


def _init_policy(task: Task) -> State:
    behaviour = task.parents["behaviour"]
    state = trainable("actor", behaviour["actor"]) | {"spread": behaviour["spread"]}
    return state | {"prior": behaviour["actor"]} if "kl_weight" in task.settings else state
