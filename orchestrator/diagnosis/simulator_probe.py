"""Measure the true effect of action perturbations in the simulator, and compare it with Q's.

A probe is a dataset state s, with its action a and a random perturbation δ. Each `*Facts` class is
the metadata that a stage stores, so its keys cannot be renamed.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import TypedDict

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata

from offsweep.algorithms.networks import get_first_critic, value
from offsweep.data import d4rl_ant
from offsweep.data.quality.dynamics_replay import (
    is_restorable,
    measure_replay_errors,
    set_state_from_observation,
)
from offsweep.data.readers import hdf5
from offsweep.diagnosis.inputs import compute_truncation_horizon, get_critic_inputs, load_critics
from offsweep.policy import Array, Policy
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.runners.dataset_cache import fetch_dataset_file, load_shared_columns
from offsweep.runners.evaluation import restore_environment
from offsweep.runners.preprocessing import compute_reward_transform
from offsweep.simulation.environment import Env
from offsweep.simulation.vector_env import VectorEnvironment, make_vector_env
from offsweep.storage.artifact_names import POLICY_FILENAME

PROBES_FILENAME = "probes.safetensors"
PROBE_STATE_COUNT = 300
STATES_PER_BATCH = 5
BOOTSTRAP_RESAMPLES = 2000
PERTURBATION_NORM = 0.3  # in actions normalised to [−1, 1]
REPLICATE_SCALES = np.array([0.9, 1.1])
"""Each probe is simulated twice. These replicates differ in their seed, and in the scale of δ.

The difference between the replicates' results measures the sampling noise.
"""
SIGNS = (1, -1)
"""The signs of δ. Over a sign axis, `values @ SIGNS` is value(a + δ) − value(a − δ)."""


class ProbeFacts(TypedDict, total=False):
    replays: bool | None
    """Whether the simulator reproduces the dataset's transitions. None if that was not tested."""
    left_out: str
    """Why the stage has no result."""


class SimulatorComparisonFacts(TypedDict):
    truth_correlation: float
    """Spearman's correlation between the predicted and the simulated return differences."""
    truth_low: float
    truth_high: float
    """The 95% bootstrap interval of `truth_correlation`."""
    repeatability: float
    """Spearman's correlation between the two replicates' return differences."""
    repeatability_low: float
    """The lower end of the 95% bootstrap interval of `repeatability`."""
    predicted_change: float
    """The median of |Q(s, a + δ) − Q(s, a − δ)|."""
    true_change: float
    """The median of |G(s, a + δ) − G(s, a − δ)|, where G is the simulated return."""
    change_noise: float
    """The median magnitude of the sampling noise in that return difference."""


def simulate_perturbations(context: StageContext) -> StageGenerator:
    """Simulate G(s, a + δ) − G(s, a − δ) at dataset rows, where G is the discounted return.

    Rewards are scaled and shifted as in the critic's training, so G is in the units of Q.
    """
    dataset = hdf5.read_dataset(fetch_dataset_file(context))
    policy = Policy.from_bytes(context.read_parent_file("policy", POLICY_FILENAME))
    gamma = context.node.settings["gamma"]
    scale, shift = compute_reward_transform(context.node.settings, dataset.rewards, dataset.ends)
    environment = restore_environment(context.node.settings)
    # Make Ant's contact-force observations match the dataset's. Settings that offsweep 0.3 stored
    # may lack this correction.
    environment = d4rl_ant.match_contact_forces(environment, dataset)
    with environment.make() as env:
        restorable_rows = np.flatnonzero(is_restorable(dataset.observations))
        if not (
            len(restorable_rows)
            and set_state_from_observation(env, dataset.observations[restorable_rows[0]])
        ):
            reason = f"the state of {environment.id} cannot be restored from an observation"
            return StageResult(metadata=ProbeFacts(left_out=reason))
    replay_result = measure_replay_errors(dataset, environment)

    rng = np.random.default_rng(context.node.rng_seed)
    replicate_count = len(REPLICATE_SCALES)
    rows = rng.choice(restorable_rows, PROBE_STATE_COUNT)
    replicate_seeds = rng.integers(2**32, size=(PROBE_STATE_COUNT, replicate_count))
    dataset_actions = policy.normalizer.normalize_action(dataset.actions[rows])
    perturbed_actions = _perturb_actions(dataset_actions, rng)

    horizon = compute_truncation_horizon(
        gamma, max_steps=environment.get_spaces().max_episode_steps
    )
    return_differences = np.empty((PROBE_STATE_COUNT, replicate_count))
    with closing(make_vector_env(replace(environment, max_episode_steps=horizon))) as vector_env:
        for start in range(0, PROBE_STATE_COUNT, STATES_PER_BATCH):
            batch = slice(start, start + STATES_PER_BATCH)
            initial_obs = dataset.observations[rows[batch]].repeat(
                replicate_count * len(SIGNS), axis=0
            )
            actions = perturbed_actions[batch].reshape(len(initial_obs), -1)
            # Both signs use the same seed: common random numbers reduce the difference's variance.
            seeds = replicate_seeds[batch].repeat(len(SIGNS)).tolist()
            episode_rewards = _simulate_rewards(vector_env, policy, initial_obs, actions, seeds)
            returns = np.array(
                [
                    (rewards * scale + shift) @ gamma ** np.arange(len(rewards))
                    for rewards in episode_rewards
                ]
            )
            return_differences[batch] = returns.reshape(-1, replicate_count, len(SIGNS)) @ SIGNS
            yield start / PROBE_STATE_COUNT
    if not np.isfinite(return_differences).all():
        reason = "the simulator gave returns that were not finite"
        return StageResult(metadata=ProbeFacts(left_out=reason))
    probes = {"rows": rows, "actions": perturbed_actions, "changes": return_differences}
    facts = ProbeFacts(replays=replay_result.is_within_tolerance if replay_result else None)
    return StageResult({PROBES_FILENAME: safetensors.numpy.save(probes)}, facts)


def compare_with_simulator(context: StageContext) -> StageGenerator:
    """Correlate Q(s, a + δ) − Q(s, a − δ) with the simulated return differences.

    Rank correlation is used, since a few perturbations that end the episode would dominate
    Pearson's correlation.
    """
    if PROBES_FILENAME not in context.parents["probe"].files:  # the simulation gave no result
        return StageResult()
    probes = safetensors.numpy.load(context.read_parent_file("probe", PROBES_FILENAME))
    columns, _ = load_shared_columns(context)
    obs, _ = get_critic_inputs(columns, probes["rows"])
    actions = torch.tensor(probes["actions"])  # (state, replicate, sign, action_dim)
    expanded_obs = obs[:, None, None].expand(*actions.shape[:-1], -1)
    first_critic = get_first_critic(load_critics(context))
    q_values = value(first_critic, expanded_obs, actions).numpy().astype(np.float64)
    predicted_differences = (q_values @ SIGNS).mean(1)
    replicate_differences = probes["changes"]  # (state, replicate)
    simulated_differences = replicate_differences.mean(1)
    yield 1

    state_count = len(simulated_differences)
    rng = np.random.default_rng(seed=0)
    resample_indices = rng.integers(state_count, size=(BOOTSTRAP_RESAMPLES, state_count))
    correlations = _compute_spearman(
        predicted_differences[resample_indices], simulated_differences[resample_indices]
    )
    correlation_low, correlation_high = np.percentile(correlations, [2.5, 97.5])
    first_replicate, second_replicate = replicate_differences.T
    repeatabilities = _compute_spearman(
        first_replicate[resample_indices], second_replicate[resample_indices]
    )
    # For independent replicates x₁ and x₂, (x₁ − x₂) / 2 has the noise variance of their mean.
    replicate_discrepancies = np.abs(np.diff(replicate_differences / REPLICATE_SCALES))
    facts = SimulatorComparisonFacts(
        truth_correlation=float(_compute_spearman(predicted_differences, simulated_differences)),
        truth_low=float(correlation_low),
        truth_high=float(correlation_high),
        repeatability=float(_compute_spearman(first_replicate, second_replicate)),
        repeatability_low=float(np.percentile(repeatabilities, 2.5)),
        predicted_change=float(np.median(np.abs(predicted_differences))),
        true_change=float(np.median(np.abs(simulated_differences))),
        change_noise=float(np.median(replicate_discrepancies) / 2),
    )
    return StageResult(metadata=facts)


def _perturb_actions(actions: Array, rng: np.random.Generator) -> Array:
    """Return clip(a ± scale · δ), of shape (state, replicate, sign, action_dim), for a random δ.

    `actions` are normalised, with shape (state, action_dim).
    """
    perturbations = rng.standard_normal(actions.shape)
    perturbations *= PERTURBATION_NORM / np.linalg.norm(perturbations, axis=1, keepdims=True)
    offsets = np.einsum("sa,r,g->srga", perturbations, REPLICATE_SCALES, SIGNS)
    perturbed_actions: Array = (actions[:, None, None] + offsets).clip(-1, 1).astype(np.float32)
    return perturbed_actions


def _simulate_rewards(
    vector_env: VectorEnvironment,
    policy: Policy,
    initial_obs: Array,
    first_actions: Array,
    seeds: Sequence[int],
) -> list[NDArray[np.float64]]:
    """Return the rewards from taking each normalised action and then following `policy`."""

    def restore_initial_state(env: Env, env_index: int) -> Array:
        set_state_from_observation(env, initial_obs[env_index], seeds[env_index])
        return initial_obs[env_index]  # type: ignore[no-any-return]

    obs = np.empty_like(initial_obs)  # reset and step write into it
    vector_env.reset(len(initial_obs), restore_initial_state, obs)
    actions_by_step = [policy.normalizer.denormalize_action(first_actions)]
    active_indices: Sequence[int] = range(len(initial_obs))
    while active_indices := vector_env.step(active_indices, actions_by_step[-1], obs):
        actions_by_step.append(policy(obs))
    actions_by_env = np.array(actions_by_step).swapaxes(0, 1)
    return [
        vector_env.get_episode_result(env_index, actions)[0]
        for env_index, actions in enumerate(actions_by_env)
    ]


def _compute_spearman(x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return Spearman's correlation along the last axis. It is 0 if either input is constant."""
    mean_rank = (x.shape[-1] + 1) / 2
    x_ranks = rankdata(x, axis=-1) - mean_rank
    y_ranks = rankdata(y, axis=-1) - mean_rank
    norm_product = np.sqrt(np.square(x_ranks).sum(-1) * np.square(y_ranks).sum(-1))
    return (x_ranks * y_ranks).sum(-1) / np.maximum(norm_product, 1e-12)  # type: ignore[no-any-return]
