"""How well a dataset determines the effect of each action component, from a dynamics ensemble.

The effect is the Jacobian of the next observation and the reward with respect to the action. If the
action is a linear function of the observation, every Jacobian fits the dataset equally well, and
the members' different priors keep theirs apart.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offsweep.algorithms.dynamics import Standardizer, predict_transition, select_held_out_rows
from offsweep.algorithms.learner import Batch, State
from offsweep.algorithms.stages import HISTORY_SETTING

PERTURBATION = 0.15  # in standard deviations of the dataset's action
SATURATED_WEIGHT = 0.1
MAX_REGRESSION_ROWS = 100_000
MIN_ROUNDED_LEVELS = 10  # a column with fewer distinct values is discrete, and not rounded
MAX_ROUNDING_SHARE = 2  # a column whose rounding would explain more than this is exact


def compute_jacobians(model: State, obs: Tensor, action: Tensor) -> Tensor:
    """Return each member's Jacobian by central differences, in standardised units.

    Its shape is (members, batch, obs_dim + 1, action_dim).
    """
    action_std = Standardizer(*model["action_moments"]).std
    differences = [
        predict_transition(model, obs, action + offset).outputs
        - predict_transition(model, obs, action - offset).outputs
        for offset in torch.diag(PERTURBATION * action_std)
    ]
    return torch.stack(differences, dim=-1) / (2 * PERTURBATION)


def compute_jacobian_disagreement(model: State, data: Batch, settings: Mapping[str, Any]) -> Tensor:
    """Return the members' RMS deviation from their mean Jacobian, divided by that mean's RMS.

    It is measured on held-out rows, and has shape (action_dim,). It is at least the square root of
    `compute_rounding_share`, since the members agree on an effect that is an artefact of rounding.
    """
    held_out = select_held_out_rows(data)
    jacobians = compute_jacobians(model, held_out["obs"], held_out["action"])
    # A history's past steps are copies of the inputs. The copy of the action has a large Jacobian
    # that says nothing about the plant, so only the newest observation and the reward count.
    input_dim = data["obs"].shape[1] + data["action"].shape[1]
    past_dim = input_dim - input_dim // settings.get(HISTORY_SETTING, 1)
    jacobians = jacobians[:, :, past_dim:]
    mean_jacobian = jacobians.mean(0)
    # A policy's tanh has the slope 1 − a², so training hardly moves an action near its bounds.
    weights = (1 - held_out["action"].square()).square()[:, None] + SATURATED_WEIGHT
    variance = (weights * (jacobians - mean_jacobian).square()).mean((0, 1, 2))
    mean_square = (weights * mean_jacobian.square()).mean((0, 1))
    return ((variance + 1e-12) / (mean_square + 1e-12)).maximum(compute_rounding_share(data)).sqrt()


def compute_rounding_share(data: Batch) -> Tensor:
    """Return the share of each action's nonlinear variance that the dataset's rounding explains.

    If a controller acted on more digits than were logged, its action reveals the missing ones. It
    then predicts the next observation without causing it. The shape is (action_dim,).
    """
    stride = math.ceil(len(data["obs"]) / MAX_REGRESSION_ROWS)
    obs, action = (data[name][::stride].double() for name in ("obs", "action"))
    obs, action = obs - obs.mean(0), action - action.mean(0)
    gains = torch.linalg.lstsq(obs, action, driver="gelsd").solution  # (obs_dim, action_dim)
    residual_variance = (action - obs @ gains).square().mean(0) + 1e-12
    obs_terms = gains.square() * _estimate_rounding_variance(obs)[:, None]
    shares = torch.cat([obs_terms, _estimate_rounding_variance(action)[None]]) / residual_variance
    total: Tensor = (shares * (shares < MAX_ROUNDING_SHARE)).sum(0)
    return total.clamp_max(1).float()


def _estimate_rounding_variance(values: Tensor) -> Tensor:
    """Return step² / 12 per column, where step is the median gap between its distinct values."""
    gaps = [column.unique().diff() for column in values.T]
    steps = [gap.median().item() if len(gap) + 1 >= MIN_ROUNDED_LEVELS else 0.0 for gap in gaps]
    return torch.tensor(steps).square() / 12
