"""ReLU critics for a contextual bandit, one per seed, trained together as one vectorised batch."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from offsweep.algorithms import losses, networks
from offsweep.core import hardware
from offsweep.studies.bandit_domain import Points

HIDDEN_SIZES = 64, 64
LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class FittedCritics:
    params: networks.Params
    steps_to_threshold: NDArray[np.float64]
    """Shape (seed_count,): the steps taken to reach `loss_threshold`, or NaN if never reached."""

    def compute_values(self, points: Points) -> NDArray[np.float32]:
        """Return Q, with shape (seed_count, point_count)."""
        return self._compute_q_and_gradient(points)[0].numpy()

    def compute_gradients(self, points: Points) -> NDArray[np.float32]:
        """Return ∇Q, with shape (seed_count, point_count, 2)."""
        return self._compute_q_and_gradient(points)[1].numpy()

    def _compute_q_and_gradient(self, points: Points) -> tuple[torch.Tensor, torch.Tensor]:
        with hardware.limit_threads():
            return networks.compute_q_and_gradient(self.params, *_split_points(points))


@hardware.limit_threads()
def fit_critics(
    points: Points,
    rewards: NDArray[np.floating],
    seed_count: int,
    *,
    loss_threshold: float,
    max_steps: int,
    zero_action_weights: bool = False,
    beta: float = 0,
) -> FittedCritics:
    """Train each critic by full-batch Adam until its MSE on `rewards` is at most `loss_threshold`.

    Training stops after `max_steps` at the latest. With `zero_action_weights`, the action's input
    weights are fixed at zero. `beta` is the weight of the gradient penalty.
    """
    layer_sizes = [2, *HIDDEN_SIZES, 1]
    seed_params = [
        networks.init_mlp(np.random.default_rng(seed), layer_sizes) for seed in range(seed_count)
    ]
    params = [torch.stack(tensors).requires_grad_() for tensors in zip(*seed_params, strict=True)]
    final_params = [param.detach().clone() for param in params]
    steps_to_threshold = np.full(seed_count, np.nan)
    optimiser = torch.optim.Adam(params, LEARNING_RATE, fused=True)
    inputs = _split_points(points)
    targets = torch.tensor(rewards, dtype=torch.float32)
    for step in range(max_steps + 1):
        if zero_action_weights:
            params[0].data[:, 1] = 0  # first-layer weights: (seed, state or action, unit)
        if beta:
            q, penalty = losses.compute_q_and_penalty(params, *inputs)
        else:
            q, penalty = networks.value(params, *inputs), torch.zeros(())
        mse_per_seed = (q - targets).square().mean(-1)
        # A seed's result is its parameters when it first reaches the threshold, or at `max_steps`.
        # The batch keeps updating that seed afterwards, but those updates are discarded.
        reaches_threshold = np.isnan(steps_to_threshold) & (
            mse_per_seed.detach().numpy() <= loss_threshold
        )
        steps_to_threshold[reaches_threshold] = step
        is_final_step = reaches_threshold | (np.isnan(steps_to_threshold) & (step == max_steps))
        if is_final_step.any():
            for final_param, param in zip(final_params, params, strict=True):
                final_param[is_final_step] = param.data[is_final_step]
        if not np.isnan(steps_to_threshold).any():
            break
        optimiser.zero_grad()
        (mse_per_seed.sum() + beta * penalty).backward()
        optimiser.step()
    return FittedCritics(final_params, steps_to_threshold)


def _split_points(points: Points) -> tuple[torch.Tensor, ...]:
    """Return the states and the actions, each with shape (point_count, 1)."""
    return tuple(torch.tensor(points, dtype=torch.float32).split(1, dim=1))
