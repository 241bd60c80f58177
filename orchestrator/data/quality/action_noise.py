"""Estimating how nearly a dataset's actions are a deterministic function of the observation."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial import KDTree

from offsweep.algorithms import phased
from offsweep.algorithms.learner import Task
from offsweep.algorithms.networks import act
from offsweep.algorithms.trainer import Trainer
from offsweep.core import hardware
from offsweep.data.dataset import BoolArray, Dataset
from offsweep.policy import Array

BC_SETTINGS = {"hidden": (128, 128), "batch_size": 256}
BC_UPDATE_COUNT = 3000
LEARNING_RATES = (3e-3, 1e-3, 2e-4)  # decaying, to reduce the optimiser's noise in the final fit
MIN_ROW_COUNT = 500
MAX_ROW_COUNT = 200_000
MAX_QUERY_COUNT = 5000  # held-out rows whose nearest neighbour is looked up
SEGMENT_COUNT = 50  # the rows are split into this many equal segments of consecutive rows
HOLDOUT_SEGMENT_COUNT = 10


@dataclass(frozen=True)
class ActionNoiseEstimate:
    """Fractions of the action variance, measured on held-out segments of the dataset."""

    explained_fraction: float
    """1 − mean squared error / action variance, for a small behaviour cloning (BC) policy."""
    noise_fraction: float
    """The estimated fraction of the action variance that is noise.

    The noise variance is mean(‖r − r′‖²) / 2, for the BC residuals r and r′ of nearest neighbours.
    That tends to overestimate it, because their approximation errors do not cancel exactly.
    """


def estimate_action_noise(dataset: Dataset) -> ActionNoiseEstimate | None:
    """Estimate the action noise. Return None if there are too few rows, or actions are constant.

    A BC policy's residual is its approximation error plus the behaviour policy's noise. The
    approximation error is nearly equal at nearby observations and the noise is independent, so the
    difference between nearest neighbours' residuals isolates the noise.
    """
    if len(dataset) < MIN_ROW_COUNT or not np.ptp(dataset.actions, axis=0).any():
        return None
    rng = np.random.default_rng(0)
    rows = np.sort(rng.permutation(len(dataset))[:MAX_ROW_COUNT])
    obs = dataset.observations[rows]
    obs = (obs - obs.mean(0)) / np.where(np.ptp(obs, axis=0) > 0, obs.std(0), 1)
    actions = dataset.actions[rows]
    half_range = np.ptp(actions, axis=0) / 2
    centered_actions = actions - actions.min(0) - half_range
    # Scale to [−0.9, 0.9], where the policy's tanh does not saturate.
    actions = 0.9 * centered_actions / np.where(half_range > 0, half_range, 1)

    # Hold out whole segments: consecutive rows are correlated, so a split by row would leak.
    segment_indices = np.arange(len(rows)) * SEGMENT_COUNT // len(rows)
    is_holdout = rng.permutation(SEGMENT_COUNT)[segment_indices] < HOLDOUT_SEGMENT_COUNT
    is_training = ~is_holdout
    residuals = actions - _predict_with_bc(obs, actions, is_training, rng)
    action_variance = actions.var(0).sum()

    query_rows = rng.permutation(np.flatnonzero(is_holdout))[:MAX_QUERY_COUNT]
    # `eps` accepts a neighbour up to 1.5 times as far as the nearest, which is faster.
    distances, neighbour_indices = KDTree(obs[is_training]).query(obs[query_rows], eps=0.5)
    # Keep the closest 20% of the (query, neighbour) pairs, whose approximation errors cancel best.
    pair_count = max(50, len(query_rows) // 5)
    closest_pairs = np.argsort(distances)[:pair_count]
    query_residuals = residuals[query_rows[closest_pairs]]
    neighbour_residuals = residuals[is_training][neighbour_indices[closest_pairs]]
    differences = query_residuals - neighbour_residuals
    unexplained_fraction = float(np.square(residuals[is_holdout]).sum(1).mean() / action_variance)
    # The difference of two independent noise samples has twice their variance.
    noise_fraction = float(np.square(differences).sum(1).mean() / 2 / action_variance)
    # The noise is part of what BC leaves unexplained, so it cannot exceed that fraction.
    return ActionNoiseEstimate(
        max(0, 1 - unexplained_fraction), min(1, noise_fraction, unexplained_fraction)
    )


@hardware.limit_threads()
def _predict_with_bc(
    obs: Array, actions: Array, is_training: BoolArray, rng: np.random.Generator
) -> Array:
    """Train a BC policy on the rows where `is_training`, and return its action for every row."""
    training_data = {
        "obs": torch.from_numpy(obs[is_training]),
        "action": torch.from_numpy(actions[is_training]),
    }
    learner = phased.build_bc_learner(Task(training_data, BC_SETTINGS, {}, rng))
    for learning_rate in LEARNING_RATES:
        trainer = Trainer(learner, BC_SETTINGS | {"actor_lr": learning_rate})
        trainer.run_steps(BC_UPDATE_COUNT // len(LEARNING_RATES), rng)
        learner = replace(learner, state=trainer.state)
    return act(learner.state["actor"], torch.from_numpy(obs)).numpy()
