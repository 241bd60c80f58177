"""The `dynamics` stage: an ensemble that predicts the next observation, reward and termination.

Each member adds a fixed random linear function of the action to its output: a randomised prior
(Osband et al., 2018). Training removes the prior only as far as the dataset determines the action's
effect, so the members disagree where it does not. They come in pairs with opposite priors, which
cancel in the ensemble's mean.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.muon import apply_muon_step, init_muon_state
from offsweep.algorithms.networks import Params, apply_mlp

HELD_OUT_FRACTION = 0.05
MAX_BLOCK_ROWS = 50  # consecutive rows are correlated, so they are held out in blocks
MIN_BLOCK_COUNT = 200
HUBER_DELTA = 0.1
INITIAL_TERMINAL_LOGIT = -8.0
MIN_STD = 1e-6
MAX_CALIBRATION_ROWS = 4096
UNCERTAINTY_QUANTILE = 0.99
MIN_UNCERTAINTY_UNIT = 0.2  # a smaller disagreement is negligible, however accurate the model is
MAX_UNCERTAINTY = 5.0
"""Above this `Transition.uncertainty`, a rollout has left the dataset and is not continued."""
RANGE_MARGIN = 0.25  # as a fraction of an observation component's range in the dataset


class Standardizer(NamedTuple):
    mean: Tensor
    std: Tensor

    def standardize_values(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std

    def restore_values(self, values: Tensor) -> Tensor:
        return self.mean + self.std * values


class Prediction(NamedTuple):
    outputs: Tensor
    """(members, batch, obs_dim + 1): the observation's change and the reward, standardised."""
    terminal_logits: Tensor
    """(members, batch)."""

    @property
    def disagreement(self) -> Tensor:
        """The norm of the members' standard deviation, (batch,)."""
        return (self.outputs - self.outputs.mean(0)).square().mean(0).sum(-1).sqrt()


def build_dynamics_learner(task: Task) -> Learner:
    """Build the ensemble's learner. The rows of `get_held_out_mask` only enter its metrics."""
    data, member_count = task.data, task.settings["members"]
    targets = compute_targets(data)
    prior_shape = member_count // 2, task.action_dim, task.obs_dim + 1
    signs = torch.from_numpy(task.rng.choice(np.array([-1, 1], np.float32), prior_shape))
    network = task.create_mlp(
        "critic", task.obs_dim + task.action_dim, task.obs_dim + 2, [member_count]
    )
    state = init_muon_state("dynamics", network) | {
        "prior": [torch.cat([signs, -signs]) / task.action_dim**0.5],
        "obs_moments": _compute_moments(data["obs"]),
        "action_moments": _compute_moments(data["action"]),
        "target_moments": _compute_moments(targets),
    }
    is_held_out = get_held_out_mask(len(targets))
    columns = task.select_columns("obs", "action", "terminal") | {
        "target": Standardizer(*state["target_moments"]).standardize_values(targets),
        # The mean of weight · error over a batch is an unbiased estimate of the held-out error.
        "held_out_weight": is_held_out / is_held_out.float().mean(),
    }
    return Learner(state, columns, [(1, update_dynamics)])


def compute_targets(data: Batch) -> Tensor:
    """Return the observation's change and the reward, (rows, obs_dim + 1).

    The change is 0 in a terminal transition, whose next observation may be a placeholder.
    """
    change = (data["next_obs"] - data["obs"]) * (1 - data["terminal"][:, None])
    return torch.cat([change, data["reward"][:, None]], dim=-1)


def get_held_out_mask(row_count: int) -> Tensor:
    """Return a mask of shape (row_count,), which depends on nothing else and is never empty."""
    block_rows = min(MAX_BLOCK_ROWS, max(1, row_count // MIN_BLOCK_COUNT))
    block_indices = torch.arange(row_count) // block_rows
    ranks = torch.from_numpy(np.random.default_rng(0).permutation(int(block_indices[-1]) + 1))
    return (ranks < HELD_OUT_FRACTION * len(ranks))[block_indices]


def select_held_out_rows(data: Batch) -> Batch:
    """Return at most MAX_CALIBRATION_ROWS evenly spaced rows that no ensemble was trained on."""
    rows = get_held_out_mask(len(data["obs"])).nonzero()[:, 0]
    stride = math.ceil(len(rows) / MAX_CALIBRATION_ROWS)
    return {name: column[rows[::stride]] for name, column in data.items()}


def predict_transition(model: State, obs: Tensor, action: Tensor) -> Prediction:
    """Run every member. `model` is the stage's state, and the inputs are as in a `Batch`."""
    obs = Standardizer(*model["obs_moments"]).standardize_values(obs)
    action = Standardizer(*model["action_moments"]).standardize_values(action)
    outputs = apply_mlp(model["dynamics"], torch.cat([obs, action], dim=-1))
    prior_outputs = action @ model["prior"][0]
    return Prediction(outputs[..., :-1] + prior_outputs, outputs[..., -1] + INITIAL_TERMINAL_LOGIT)


def compute_errors(outputs: Tensor, target: Tensor, terminal: Tensor) -> Tensor:
    """Return outputs − target, with 0 for the observation's change in a terminal transition."""
    errors = outputs - target
    return torch.cat([errors[..., :-1] * (1 - terminal[:, None]), errors[..., -1:]], dim=-1)


def compute_held_out_residuals(model: State, data: Batch) -> Tensor:
    """Return target − the ensemble's mean on held-out rows, standardised, (rows, obs_dim + 1)."""
    held_out = select_held_out_rows(data)
    outputs = predict_transition(model, held_out["obs"], held_out["action"]).outputs
    target = Standardizer(*model["target_moments"]).standardize_values(compute_targets(held_out))
    return -compute_errors(outputs.mean(0), target, held_out["terminal"])


def update_dynamics(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    terminal, held_out_weight = batch["terminal"], batch["held_out_weight"]

    def compute_loss(network: Params) -> tuple[Tensor, Metrics]:
        outputs, logits = predict_transition(
            state | {"dynamics": network}, batch["obs"], batch["action"]
        )
        errors = compute_errors(outputs, batch["target"], terminal)
        huber = functional.smooth_l1_loss(
            errors, torch.zeros_like(errors), reduction="none", beta=HUBER_DELTA
        )
        cross_entropy = functional.softplus(logits) - terminal * logits
        loss = ((huber.mean(-1) + cross_entropy) * (held_out_weight == 0)).mean()
        absolute_errors = errors.mean(0).abs()  # of the ensemble's mean
        return loss, {
            "dynamics_loss": loss,
            "held_out_obs_error": (held_out_weight * absolute_errors[:, :-1].mean(-1)).mean(),
            "held_out_reward_error": (held_out_weight * absolute_errors[:, -1]).mean(),
            "held_out_terminal_loss": (held_out_weight * cross_entropy).mean(),
        }

    return apply_muon_step(state, "dynamics", compute_loss, hyper["dynamics_lr"])


class Transition(NamedTuple):
    """One simulated step. Each field's first axis is the batch."""

    next_obs: Tensor
    reward: Tensor
    terminal_probability: Tensor
    uncertainty: Tensor
    """The members' disagreement, as a multiple of its 99th percentile on held-out rows."""
    has_left_dataset: Tensor
    """True if the uncertainty or `next_obs` is too far beyond the dataset's to continue."""


def calibrate_model(model: State, data: Batch) -> State:
    """Return `model` with the entry `limits`, which `simulate_step` needs."""
    held_out = select_held_out_rows(data)
    disagreement = predict_transition(model, held_out["obs"], held_out["action"]).disagreement
    low = data["obs"].amin(0).minimum(data["next_obs"].amin(0))
    high = data["obs"].amax(0).maximum(data["next_obs"].amax(0))
    margin = RANGE_MARGIN * (high - low) + 1e-3
    uncertainty_unit = disagreement.quantile(UNCERTAINTY_QUANTILE).clamp_min(MIN_UNCERTAINTY_UNIT)
    return model | {"limits": [low - margin, high + margin, uncertainty_unit]}


def simulate_step(
    model: State,
    obs: Tensor,
    action: Tensor,
    member_weights: Tensor | None = None,
    residual: Tensor | float = 0.0,
) -> Transition:
    """Take one step in the result of `calibrate_model`.

    Args:
        model: The calibrated ensemble.
        obs: (batch, obs_dim).
        action: (batch, action_dim).
        member_weights: (members, batch), each column summing to 1. By default, equal weights.
        residual: Noise to add to the standardised outputs, (batch, obs_dim + 1).
    """
    low, high, uncertainty_unit = model["limits"]
    prediction = predict_transition(model, obs, action)
    if member_weights is None:
        member_weights = torch.full_like(prediction.terminal_logits, 1 / len(prediction.outputs))
    outputs = (member_weights[..., None] * prediction.outputs).sum(0) + residual
    targets = Standardizer(*model["target_moments"]).restore_values(outputs)
    unclipped_obs = obs + targets[:, :-1]
    next_obs = unclipped_obs.maximum(low).minimum(high)
    uncertainty = prediction.disagreement / uncertainty_unit
    return Transition(
        next_obs,
        reward=targets[:, -1],
        terminal_probability=(member_weights * prediction.terminal_logits).sum(0).sigmoid(),
        uncertainty=uncertainty,
        has_left_dataset=(uncertainty > MAX_UNCERTAINTY) | (next_obs != unclipped_obs).any(-1),
    )


def _compute_moments(values: Tensor) -> Params:
    return [values.mean(0), values.std(0, correction=0).clamp_min(MIN_STD)]
