"""Comparing the dynamics ensemble's Jacobian, ∂s′/∂a, with the simulator's."""

import numpy as np
import torch

from offsweep.algorithms.dynamics import Standardizer, get_held_out_mask
from offsweep.algorithms.identifiability import PERTURBATION, compute_jacobians
from offsweep.core.observations import get_step_obs_dim
from offsweep.data import d4rl_ant
from offsweep.data.quality.dynamics_replay import is_restorable, set_state_from_observation
from offsweep.data.readers import hdf5
from offsweep.policy import Array, Normalizer
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.runners.dataset_cache import fetch_dataset_file
from offsweep.runners.evaluation import restore_environment
from offsweep.runners.identifiability import load_dynamics_inputs
from offsweep.simulation.environment import Env
from offsweep.storage.stage_metadata import JacobianMetadata

STATE_COUNT = 200
MIN_OFFSET = 1e-3  # in actions normalised to [−1, 1], for an action that is nearly constant


def compare_jacobians(context: StageContext) -> StageGenerator:
    """Compute both Jacobians at held-out rows, in the ensemble's standardised units."""
    model, task, normalizer = load_dynamics_inputs(context)
    dataset = hdf5.read_dataset(fetch_dataset_file(context))
    environment = restore_environment(context.node.settings)
    environment = d4rl_ant.match_contact_forces(environment, dataset)
    is_usable = get_held_out_mask(len(dataset)).numpy() & is_restorable(dataset.observations)
    rows = task.rng.permutation(np.flatnonzero(is_usable))[:STATE_COUNT]
    obs, actions = task.data["obs"][rows], task.data["action"][rows]
    action_std = Standardizer(*model["action_moments"]).std.numpy()
    change_std = Standardizer(*model["target_moments"]).std.numpy()[:-1] * normalizer.obs_scale
    offsets = np.maximum(PERTURBATION * action_std, MIN_OFFSET)

    simulated = []
    with environment.make() as env:
        if not (len(rows) and set_state_from_observation(env, dataset.observations[rows[0]])):
            reason = f"the state of {environment.id} cannot be restored from an observation"
            return StageResult(metadata={"left_out": reason})
        for raw_obs, action in zip(dataset.observations[rows], actions.numpy(), strict=True):
            simulated.append(_simulate_jacobian(env, normalizer, raw_obs, action, offsets))
            yield len(simulated) / len(rows)
    true = torch.from_numpy(np.stack(simulated) * action_std / change_std[:, None])
    if not true.isfinite().all():
        return StageResult(metadata={"left_out": "the simulator's observations were not finite"})
    predicted = compute_jacobians(model, obs, actions).mean(0)[:, :-1]  # without the reward
    # A history's past steps are only copies, so the errors are those of the newest observation.
    step_obs_dim = get_step_obs_dim(dataset.obs_dim, dataset.action_dim, environment.history)
    newest_predicted, newest_true = predicted[:, -step_obs_dim:], true[:, -step_obs_dim:]
    errors = (newest_predicted - newest_true).norm(dim=1)
    relative_errors = errors / newest_true.norm(dim=1).clamp_min(1e-6)
    cosines = torch.cosine_similarity(newest_predicted, newest_true, 1)
    metadata = JacobianMetadata(
        jacobian_error=relative_errors.quantile(0.5, dim=0).tolist(),
        jacobian_cosine=cosines.quantile(0.5, dim=0).tolist(),
        model_jacobian=predicted.mean(0).tolist(),
        true_jacobian=true.mean(0).tolist(),
    )
    return StageResult(metadata=metadata)


def _simulate_jacobian(
    env: Env, normalizer: Normalizer, obs: Array, action: Array, offsets: Array
) -> Array:
    """Return ∂(raw next observation)/∂(normalised action), of shape (obs_dim, action_dim)."""

    def simulate_next_obs(perturbed_action: Array) -> Array:
        set_state_from_observation(env, obs)  # with one seed, so that process noise cancels
        return np.array(env.step(normalizer.denormalize_action(perturbed_action))[0])

    columns = []
    for offset in np.diag(offsets):
        upper, lower = np.minimum(action + offset, 1), np.maximum(action - offset, -1)
        difference = simulate_next_obs(upper) - simulate_next_obs(lower)
        columns.append(difference / (upper - lower).max())
    return np.stack(columns, axis=1).astype(np.float32)
