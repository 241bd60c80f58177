"""The stages of the identifiability test, for `diagnose` and `ope`."""

import numpy as np
import torch

from offsweep.algorithms import dynamics
from offsweep.algorithms.identifiability import compute_jacobian_disagreement
from offsweep.algorithms.learner import Learner, State, Task
from offsweep.policy import Normalizer
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.runners.dataset_cache import load_shared_columns
from offsweep.runners.preprocessing import create_task
from offsweep.runners.training_state import load_parent_weights
from offsweep.storage.stage_metadata import IdentifiabilityMetadata


def build_held_out_dynamics_learner(task: Task) -> Learner:
    """Build an ensemble like that of `model_based`, as a stage of its own."""
    return dynamics.build_dynamics_learner(task)


def load_dynamics_inputs(context: StageContext) -> tuple[State, Task, Normalizer]:
    """Return the calibrated ensemble of the parent `dynamics`, the dataset, and its normaliser."""
    columns, normalizer = load_shared_columns(context)
    rng = np.random.default_rng(context.node.rng_seed)
    task = create_task(columns, context.node.settings, parents={}, rng=rng)
    model = dynamics.calibrate_model(load_parent_weights(context, "dynamics"), task.data)
    return model, task, normalizer


def measure_identifiability(context: StageContext) -> StageGenerator:
    """Measure the members' Jacobian disagreement, and the ensemble's held-out error."""
    model, task, normalizer = load_dynamics_inputs(context)
    errors = dynamics.compute_held_out_residuals(model, task.data).abs()
    action_range = torch.from_numpy(normalizer.action_high - normalizer.action_low)
    yield 1
    metadata = IdentifiabilityMetadata(
        disagreement=compute_jacobian_disagreement(model, task.data, task.settings).tolist(),
        action_std=(task.data["action"].std(0, correction=0) * action_range / 2).tolist(),
        action_range=action_range.tolist(),
        obs_error=errors[:, :-1].mean().item(),
        reward_error=errors[:, -1].mean().item(),
    )
    return StageResult(metadata=metadata)
