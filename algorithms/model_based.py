"""`model_based`: PPO inside the dynamics ensemble, in a trust region around the BC policy.

Each update advances `batch_size` rollouts by one step, and appends that step to a queue. It then
trains on the queue's oldest step, whose advantage (GAE) comes from the steps that follow it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from offsweep.algorithms import dynamics, residual_policy
from offsweep.algorithms.dynamics import Standardizer
from offsweep.algorithms.dynamics_settings import compute_trust_radii
from offsweep.algorithms.episodes import compute_discounted_sum, get_timesteps
from offsweep.algorithms.identifiability import compute_jacobian_disagreement
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.mlp import MLP
from offsweep.algorithms.muon import apply_muon_step, init_muon_state
from offsweep.algorithms.networks import (
    Params,
    apply_mlp,
    compute_pre_tanh_action,
    compute_state_value,
    init_mlp,
)
from offsweep.algorithms.optim import descend, trainable

QUEUE_LENGTH = 16
VALUE_WIDTH = 128
CLIP_RANGE = 0.2  # of PPO's probability ratio
WARMUP_FRACTION = 0.1  # of the steps, in which only the value network trains
BARRIER_WEIGHT = 0.5
MIN_RESTART_PROBABILITY = 0.002
RETURN_STD = 4.0  # of the dataset's discounted returns, once rewards are scaled
UNCERTAINTY_LOSS = 16.0  # the value that a permanent uncertainty of 1 loses
OUTSIDE_VALUE = -24.0  # after a rollout has left the dataset, unless termination is worse


class RolloutStep(NamedTuple):
    """One step of each rollout. In the state's queue, each field has a leading time axis."""

    obs: Tensor
    bc_output: Tensor
    """The BC policy's action before the tanh."""
    output: Tensor
    """The policy's action before the noise and the tanh."""
    action_noise: Tensor
    """Standard normal."""
    value: Tensor
    td_error: Tensor
    continues: Tensor
    """0 if the rollout restarts after this step, and otherwise 1."""


class RewardTransform(NamedTuple):
    """Training sees (reward − mean) / scale, and `terminal_value` after a termination."""

    mean: Tensor
    scale: Tensor
    terminal_value: Tensor


def build_model_based_learner(task: Task) -> Learner:
    """Build the learner. If the action's effect is unidentified, it has no update."""
    data, settings = task.data, task.settings
    bc_actor = task.parents["clone"]["actor"]
    model = dynamics.calibrate_model(task.parents["dynamics"], data)
    disagreement = compute_jacobian_disagreement(model, data, settings)
    limits = settings["trust_radius"], settings["max_disagreement"]
    trust_radius = torch.tensor(compute_trust_radii(disagreement.tolist(), *limits))
    state = {"actor": bc_actor, "trust_radius": [trust_radius]}
    if not trust_radius.any():
        return Learner(state, task.select_columns("obs"), [])

    correction = residual_policy.init_correction(task, bc_actor)
    value_sizes = [task.obs_dim, VALUE_WIDTH, VALUE_WIDTH, 1]
    restart_probability = task.ends.float().mean().clamp_min(MIN_RESTART_PROBABILITY)
    restart_obs = select_restart_states(task)
    rows = task.rng.integers(len(task.ends), size=settings["batch_size"])
    queue_shape = QUEUE_LENGTH, settings["batch_size"]
    field_shapes = [[task.obs_dim], *[[task.action_dim]] * 3, *[[]] * 3]
    state |= {
        "actor": residual_policy.add_networks(bc_actor, correction),
        "bc/actor": bc_actor,
        **{f"model/{name}": params for name, params in model.items()},
        **trainable("correction", correction),
        **init_muon_state("value", init_mlp(task.rng, value_sizes, architecture=MLP("silu"))),
        "rollout/reward_transform": list(fit_reward_transform(task, model)),
        "rollout/restart_probability": [restart_probability],
        "rollout/obs": [restart_obs[rows]],
        "rollout/queue": [torch.zeros(*queue_shape, *shape) for shape in field_shapes],
    }
    # Besides the action noise, a row needs one value for termination and one for a restart.
    return Learner(state, {"obs": restart_obs}, [(1, update_policy)], task.action_dim + 2)


def fit_reward_transform(task: Task, model: State) -> RewardTransform:
    """Centre the model's rewards, and scale them so that the dataset's returns have RETURN_STD."""
    reward, gamma = task.data["reward"], task.settings["gamma"]
    mean, std = reward.mean(), reward.std(correction=0).clamp_min(dynamics.MIN_STD)
    # After a termination every reward is 0, which centring turns into −mean. If the dataset has no
    # termination, the value is 0, so that a spurious one in the model has little effect.
    terminal_value = -task.settings["termination_weight"] * mean / (1 - gamma)
    terminal_value = terminal_value * task.data["terminal"].any()
    centred_reward = reward - mean + gamma * task.data["terminal"] * terminal_value
    returns = compute_discounted_sum(centred_reward, gamma, task.ends)
    scale = returns.std(correction=0).maximum(std) / RETURN_STD
    # The model predicts the original rewards, without `reward_scale` and `reward_shift`.
    model_mean, model_std = (moment[-1] for moment in model["target_moments"])
    return RewardTransform(model_mean, scale * model_std / std, terminal_value / scale)


def select_restart_states(task: Task) -> Tensor:
    """Return the dataset's observations, with half of them replaced by their episode's first.

    The start of an episode is a small part of the dataset, but every episode passes through it.
    """
    rows = torch.arange(len(task.ends))
    first_rows = rows - get_timesteps(task.ends)
    return task.data["obs"][torch.where(rows % 2 == 0, first_rows, rows)]


def update_policy(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    new_step, next_obs, rollout_metrics = advance_rollouts(state, batch["obs"], noise, hyper)
    queue = RolloutStep(
        *(
            torch.cat([history[1:], latest[None]])
            for history, latest in zip(state["rollout/queue"], new_step, strict=True)
        )
    )
    oldest = RolloutStep(*(field[0] for field in queue))
    advantage = compute_advantage(queue, hyper["gamma"] * hyper["gae_lambda"])

    def compute_value_loss(network: Params) -> tuple[Tensor, Metrics]:
        target = oldest.value + advantage
        loss = (compute_state_value(network, oldest.obs) - target).square().mean()
        return loss, {"value_loss": loss}

    value_lr = hyper["value_lr"] * (hyper["step"] >= QUEUE_LENGTH)
    value_changes, value_metrics = apply_muon_step(state, "value", compute_value_loss, value_lr)
    actor_changes, actor_metrics = update_correction(state, oldest, advantage, hyper)
    changes = {"rollout/obs": [next_obs], "rollout/queue": list(queue)}
    return changes | value_changes | actor_changes, rollout_metrics | value_metrics | actor_metrics


def advance_rollouts(
    state: State, restart_obs: Tensor, noise: Tensor, hyper: Hyperparameters
) -> tuple[RolloutStep, Tensor, Metrics]:
    """Take one step in the ensemble. Return it, the next observations, and metrics."""
    model = {
        name.removeprefix("model/"): params
        for name, params in state.items()
        if name.startswith("model/")
    }
    [obs] = state["rollout/obs"]
    [restart_probability] = state["rollout/restart_probability"]
    action_noise, uniforms = noise[:, :-2], torch.special.ndtr(noise[:, -2:])
    bc_output = compute_pre_tanh_action(state["bc/actor"], obs)
    output = bc_output + apply_correction(state, state["correction"], obs)
    noise_std = hyper["policy_noise"] * _get_action_std(state)
    # Noise after the tanh would often be clipped, and so would bias every saturated action.
    action = (output + noise_std * action_noise).tanh()
    transition = dynamics.simulate_step(model, obs, action)

    transform = RewardTransform(*state["rollout/reward_transform"])
    penalty = hyper["uncertainty_weight"] * (1 - hyper["gamma"]) * UNCERTAINTY_LOSS
    reward = (transition.reward - transform.mean) / transform.scale
    reward = reward - penalty * transition.uncertainty
    is_terminal = uniforms[:, 0] < transition.terminal_probability
    both_obs = torch.cat([obs, transition.next_obs])
    value, next_value = compute_state_value(state["value"], both_obs).chunk(2)
    outside_value = transform.terminal_value.clamp_max(OUTSIDE_VALUE)
    next_value = torch.where(transition.has_left_dataset, outside_value, next_value)
    next_value = torch.where(is_terminal, transform.terminal_value, next_value)
    td_error = reward + hyper["gamma"] * next_value - value

    restarts = is_terminal | transition.has_left_dataset | (uniforms[:, 1] < restart_probability)
    next_obs = torch.where(restarts[:, None], restart_obs, transition.next_obs)
    continues = 1 - restarts.float()
    step = RolloutStep(obs, bc_output, output, action_noise, value, td_error, continues)
    metrics = {
        "model_reward": transition.reward.mean(),
        "uncertainty": transition.uncertainty.mean(),
        "terminal_rate": is_terminal.float().mean(),
        "outside_rate": transition.has_left_dataset.float().mean(),
    }
    return step, next_obs, metrics


def compute_advantage(queue: RolloutStep, decay: Tensor) -> Tensor:
    """Return Σₜ decayᵗ δₜ for the queue's oldest step, up to each rollout's first restart."""
    advantage = queue.td_error[-1]
    for index in reversed(range(len(queue.td_error) - 1)):
        advantage = queue.td_error[index] + decay * queue.continues[index] * advantage
    return advantage


def apply_correction(state: State, correction: Params, obs: Tensor) -> Tensor:
    return _get_action_std(state) * apply_mlp(correction, obs)


def update_correction(
    state: State, step: RolloutStep, advantage: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    """Take a PPO step, subject to mean((deviation from the BC policy / trust radius)²) ≤ 1."""
    advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
    action_std = _get_action_std(state)
    noise_std = hyper["policy_noise"] * action_std
    [trust_radius] = state["trust_radius"]

    def compute_loss(correction: Params) -> tuple[Tensor, Metrics]:
        output = step.bc_output + apply_correction(state, correction, step.obs)
        shift = (output - step.output) / noise_std
        ratio = (shift * (step.action_noise - shift / 2)).sum(-1).clamp_max(5).exp()
        clipped_ratio = ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
        actor_loss = -torch.minimum(ratio * advantage, clipped_ratio * advantage).mean()
        deviation = (output.tanh() - step.bc_output.tanh()) / action_std
        relative_deviation = deviation / trust_radius.clamp_min(1e-3)
        violation = (relative_deviation.square().mean() - 1).relu()
        loss = actor_loss + BARRIER_WEIGHT * violation.square()
        return loss, {"deviation": deviation.square().mean().sqrt()}

    is_active = hyper["step"] > max(QUEUE_LENGTH, WARMUP_FRACTION * hyper["steps"])
    changes, metrics = descend(state, "correction", compute_loss, hyper["policy_lr"] * is_active)
    correction = residual_policy.scale_output(changes["correction"], action_std)
    actor = residual_policy.add_networks(state["bc/actor"], correction)
    return changes | {"actor": actor}, metrics


def _get_action_std(state: State) -> Tensor:
    return Standardizer(*state["model/action_moments"]).std
