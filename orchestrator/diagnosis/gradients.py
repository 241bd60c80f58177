"""The measurements of a critic or a policy that need neither training nor a simulator.

Each `*Facts` class is the metadata that a stage stores, so its keys cannot be renamed.
"""

from statistics import fmean
from typing import NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offsweep.algorithms import episodes
from offsweep.algorithms.networks import Params, compute_q_and_gradient
from offsweep.data.readers import hdf5
from offsweep.diagnosis.inputs import (
    compute_truncation_horizon,
    get_critic_inputs,
    load_critics,
    sample_rows,
)
from offsweep.policy import Policy
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.runners.dataset_cache import fetch_dataset_file, load_shared_columns
from offsweep.runners.preprocessing import TrainingColumns
from offsweep.storage.artifact_names import POLICY_FILENAME


class GradientFacts(TypedDict):
    action_slope: float
    """The mean of ‖∇ₐQ‖."""
    state_slope: float
    """The mean of ‖∇ₛQ‖."""
    lipschitz: float
    """The largest sampled ‖∇Q‖, which is a lower bound on the Lipschitz constant."""
    twin_agreement: float | None
    """The mean cosine similarity of ∇ₐQ₁ and ∇ₐQ₂. None if there is no second critic."""
    seed_agreement: float | None
    """The mean cosine similarity of ∇ₐQ₁ with other seeds' ∇ₐQ₁. None if there is one seed."""
    mean_q: NotRequired[float]
    """The mean of Q₁, on the rows whose return-to-go is not truncated by a time limit."""
    logged_return: NotRequired[float]
    """The mean of the dataset's discounted return-to-go, on the same rows."""


class RefitAgreementFacts(TypedDict):
    refit_agreement: float
    """The mean cosine similarity of ∇ₐQ₁ with that of a critic retrained on fewer episodes."""


class ActionRMSEFacts(TypedDict):
    stray: float
    """The RMSE between the policy's and the dataset's actions, both normalised to [−1, 1]."""


def measure_gradients(context: StageContext) -> StageGenerator:
    """Measure the gradients of Q₁, the critic that the actor maximises, at normalised inputs."""
    columns, _ = load_shared_columns(context)
    critics = load_critics(context)
    rows = sample_rows(len(columns["obs"]))
    obs, action = get_critic_inputs(columns, rows)
    # The gradients have shape (critic_count, row_count, obs_dim + action_dim).
    q_values, gradients = compute_q_and_gradient(critics, obs, action)
    state_gradients, action_gradients = gradients.split([obs.shape[1], action.shape[1]], dim=-1)
    yield 0.5  # the completed fraction of the stage

    # The Lipschitz lower bound also samples ‖∇Q₁‖ at actions outside the dataset.
    random_action = np.random.default_rng(seed=0).uniform(-1, 1, action.shape)
    _, random_action_gradients = compute_q_and_gradient(
        critics, obs, torch.tensor(random_action, dtype=obs.dtype)
    )
    sampled_gradients = torch.cat([gradients[0], random_action_gradients[0]])
    has_second_critic = len(action_gradients) > 1
    seed_similarities = [
        _compute_gradient_similarity(critics, load_critics(context, role), obs, action)
        for role in context.parents
        if role.startswith("peer")  # a peer is the same critic stage with another seed
    ]
    facts = GradientFacts(
        action_slope=action_gradients[0].norm(dim=-1).mean().item(),
        state_slope=state_gradients[0].norm(dim=-1).mean().item(),
        lipschitz=sampled_gradients.norm(dim=-1).max().item(),
        twin_agreement=_compute_mean_cosine(*action_gradients[:2]) if has_second_critic else None,
        seed_agreement=fmean(seed_similarities) if seed_similarities else None,
    )
    returns = compute_returns_to_go(columns, context.node.settings["gamma"])[rows]
    has_return = np.isfinite(returns)
    if has_return.any():
        facts["mean_q"] = float(q_values[0].numpy()[has_return].mean())
        facts["logged_return"] = float(returns[has_return].mean())
    return StageResult(metadata=facts)


def measure_refit_agreement(context: StageContext) -> StageGenerator:
    """Compare a critic's action gradients with those of the critic retrained on fewer episodes."""
    columns, _ = load_shared_columns(context)
    rows = sample_rows(len(columns["obs"]))
    obs, action = get_critic_inputs(columns, rows)
    yield 1
    critics = load_critics(context)
    retrained_critics = load_critics(context, "refit")
    similarity = _compute_gradient_similarity(critics, retrained_critics, obs, action)
    return StageResult(metadata=RefitAgreementFacts(refit_agreement=similarity))


def measure_action_rmse(context: StageContext) -> StageGenerator:
    """Measure the root mean square of π(s) − a on the dataset, in normalised actions."""
    dataset = hdf5.read_dataset(fetch_dataset_file(context))
    policy = Policy.from_bytes(context.read_parent_file("policy", POLICY_FILENAME))
    rows = sample_rows(len(dataset))
    policy_actions = policy.compute_normalized_action(dataset.observations[rows])
    dataset_actions = policy.normalizer.normalize_action(dataset.actions[rows])
    yield 1
    action_rmse = np.sqrt(np.square(policy_actions - dataset_actions).mean())
    return StageResult(metadata=ActionRMSEFacts(stray=float(action_rmse)))


def compute_returns_to_go(columns: TrainingColumns, gamma: float) -> NDArray[np.float64]:
    """Return each row's discounted return-to-go, or NaN where a time limit truncates it.

    A truncation is ignored if it is so many steps ahead that its discount is negligible.
    `columns["end"]` flags each episode's last row, whether it is terminal or truncated.
    """
    ends = torch.from_numpy(columns["end"] > 0)
    row_count = len(ends)
    last_rows = episodes.get_last_rows(ends).numpy()
    remaining_steps = last_rows + 1 - np.arange(row_count)
    horizon = compute_truncation_horizon(gamma, max_steps=row_count + 1)
    is_complete = (columns["terminal"][last_rows] > 0) | (remaining_steps >= horizon)
    returns = episodes.compute_discounted_sum(torch.tensor(columns["reward"]).double(), gamma, ends)
    return np.where(is_complete, returns.numpy(), np.nan)


def _compute_gradient_similarity(
    critics: Params, other_critics: Params, obs: Tensor, action: Tensor
) -> float:
    """Return the mean cosine similarity between ∇ₐQ₁ of `critics` and of `other_critics`."""
    obs_dim = obs.shape[1]
    _, gradients = compute_q_and_gradient(critics, obs, action)
    _, other_gradients = compute_q_and_gradient(other_critics, obs, action)
    return _compute_mean_cosine(gradients[0, :, obs_dim:], other_gradients[0, :, obs_dim:])


def _compute_mean_cosine(vectors: Tensor, other_vectors: Tensor) -> float:
    """Return the cosine similarity, averaged over the rows. It is 0 for a zero vector."""
    return torch.cosine_similarity(vectors, other_vectors, dim=-1, eps=1e-20).mean().item()
