"""The stages of the estimator `model_rollout`: whole episodes in a held-out dynamics ensemble.

A policy and a reference BC policy run from the same initial states, with the same noise. The
estimate is the dataset's mean return plus their difference, in which the model's bias largely
cancels. Returns are undiscounted.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from offsweep.algorithms import dynamics, episodes, fqe, phased
from offsweep.algorithms.learner import Learner, Task
from offsweep.policy import Policy
from offsweep.policy_evaluation.facts import CalibrationFacts, ModelRolloutFacts
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.runners.identifiability import load_dynamics_inputs
from offsweep.storage.artifact_names import POLICY_FILENAME

MAX_HORIZON = 2000  # steps; a longer episode is split into segments of this length
EPISODE_COUNT = 128  # in the ensemble's mean
MEMBER_EPISODE_COUNT = 32  # in each member alone
NOISE_SCALES = (0.0, 0.5, 1.0)  # the candidates, as multiples of the held-out residuals
MIN_RELATIVE_ERROR = 0.02  # the calibration error can be near 0 by chance
ACTION_SAMPLE_SIZE = 20_000  # rows
MAX_ACTION_MSE = 1e6  # stands for that of a policy whose actions are not finite


class Rollouts(NamedTuple):
    returns: Tensor
    """EPISODE_COUNT returns in the ensemble's mean, then MEMBER_EPISODE_COUNT for each member."""
    outside_fraction: float


class RolloutInputs:
    """The ensemble, and the dataset's episodes from whose initial states rollouts start."""

    def __init__(self, context: StageContext) -> None:
        self._model, task, self._normalizer = load_dynamics_inputs(context)
        self._data = task.data
        reward, terminal = task.data["reward"].double(), task.data["terminal"]
        self.horizon = min(MAX_HORIZON, fqe.infer_horizon(task.ends, terminal, gamma=1.0))
        segment_ends = episodes.get_segment_ends(task.ends, self.horizon)
        last_rows = segment_ends.nonzero()[:, 0]
        lengths = last_rows.diff(prepend=torch.tensor([-1]))
        # A segment that is truncated before the horizon has an unknown return.
        is_complete = (lengths == self.horizon) | (terminal[last_rows] > 0)
        first_rows = (last_rows - lengths + 1)[is_complete]
        logged_returns = episodes.compute_discounted_sum(reward, 1.0, segment_ends)[first_rows]
        absolute_returns = episodes.compute_discounted_sum(reward.abs(), 1.0, segment_ends)
        self.logged_return = logged_returns.mean().item()
        self.return_scale = absolute_returns[first_rows].mean().item()

        # The seed is fixed, so that every policy gets the same initial states and noise.
        sample = np.resize(np.random.default_rng(0).permutation(len(first_rows)), EPISODE_COUNT)
        self._initial_obs = task.data["obs"][first_rows[sample]]
        self.sampled_logged_return = logged_returns[sample].mean().item()
        self._residuals = dynamics.compute_held_out_residuals(self._model, task.data)
        # The worst that the dataset shows: its lowest reward, or 0 if episodes can terminate.
        self._outside_reward = min(reward.min().item(), 0 if terminal.any() else math.inf)

    def compute_actions(self, policy: Policy, obs: Tensor) -> Tensor:
        """Return normalised actions. `obs` has the ensemble's normalisation, not the policy's."""
        raw_obs = obs.numpy() * self._normalizer.obs_scale + self._normalizer.obs_mean
        return torch.from_numpy(policy.compute_normalized_action(raw_obs))

    def compute_action_mse(self, policy: Policy) -> Tensor:
        """Return the MSE from the dataset's actions over their variance, (action_dim,)."""
        stride = math.ceil(len(self._data["obs"]) / ACTION_SAMPLE_SIZE)
        obs, actions = self._data["obs"][::stride], self._data["action"][::stride]
        # For a constant action, the unit is 1% of the action's range.
        action_std = self._data["action"].std(0, correction=0)
        action_std = action_std.where(action_std > dynamics.MIN_STD, 0.02)
        return ((self.compute_actions(policy, obs) - actions) / action_std).square().mean(0)

    def run_episodes(self, policy: Policy, noise_scale: float) -> Rollouts:
        """Roll out `policy`. After a rollout leaves the dataset, it gets the worst reward."""
        member_count = len(self._model["prior"][0])
        episode_indices = torch.cat(
            [torch.arange(EPISODE_COUNT), torch.arange(MEMBER_EPISODE_COUNT).repeat(member_count)]
        )
        mean_weights = torch.full((member_count, EPISODE_COUNT), 1 / member_count)
        one_hot_weights = torch.eye(member_count).repeat_interleave(MEMBER_EPISODE_COUNT, dim=1)
        member_weights = torch.cat([mean_weights, one_hot_weights], dim=1)
        returns, step_counts, outside_counts = torch.zeros(3, len(episode_indices)).double()
        active = torch.arange(len(episode_indices))
        obs = self._initial_obs[episode_indices]
        rng = np.random.default_rng(0)
        for remaining_steps in range(self.horizon, 0, -1):
            active_episodes = episode_indices[active]
            residuals = self._residuals[rng.integers(len(self._residuals), size=EPISODE_COUNT)]
            uniforms = torch.from_numpy(rng.random(EPISODE_COUNT))[active_episodes]
            transition = dynamics.simulate_step(
                self._model,
                obs,
                self.compute_actions(policy, obs),
                member_weights[:, active],
                noise_scale * residuals[active_episodes],
            )
            is_terminal = uniforms < transition.terminal_probability
            has_left = transition.has_left_dataset & ~is_terminal
            outside_return = remaining_steps * self._outside_reward
            returns[active] += transition.reward.where(~has_left, outside_return)
            step_counts[active] += torch.where(has_left, remaining_steps, 1)
            outside_counts[active] += torch.where(
                has_left, remaining_steps, (transition.uncertainty > 1).long()
            )
            continues = ~(is_terminal | has_left)
            active, obs = active[continues], transition.next_obs[continues]
            if not len(active):
                break
        outside_fraction = outside_counts[:EPISODE_COUNT].sum() / step_counts[:EPISODE_COUNT].sum()
        return Rollouts(returns, outside_fraction.item())


def build_reference_bc_learner(task: Task) -> Learner:
    """Build the BC policy that stands in for the behaviour policy in the ensemble."""
    return phased.build_bc_learner(task)


def calibrate_rollouts(context: StageContext) -> StageGenerator:
    """Choose the noise with which the reference BC policy best reproduces the dataset's return.

    A residual may be process noise, which rollouts need, or the model's error on a deterministic
    system, which they do not.
    """
    inputs = RolloutInputs(context)
    policy = Policy.from_bytes(context.read_parent_file("policy", POLICY_FILENAME))
    candidates = []
    for noise_scale in NOISE_SCALES:
        returns, _ = inputs.run_episodes(policy, noise_scale)
        error = returns[:EPISODE_COUNT].mean().item() - inputs.sampled_logged_return
        candidates.append((error, noise_scale, returns))
        yield len(candidates) / len(NOISE_SCALES)
    error, noise_scale, returns = min(candidates, key=lambda candidate: abs(candidate[0]))
    facts = CalibrationFacts(
        rollout_horizon=inputs.horizon,
        logged_return=inputs.logged_return,
        return_scale=inputs.return_scale,
        noise_scale=noise_scale,
        calibration_error=error,
        bc_returns=returns.tolist(),
        bc_action_mse=inputs.compute_action_mse(policy).tolist(),
    )
    return StageResult(metadata=facts)


def estimate_by_model_rollout(context: StageContext) -> StageGenerator:
    """Estimate the policy's return, and measure how far it is from the dataset."""
    inputs = RolloutInputs(context)
    calibration = cast(CalibrationFacts, context.parents["calibration"].facts)
    policy = Policy.from_bytes(context.read_parent_file("policy", POLICY_FILENAME))
    returns, outside_fraction = inputs.run_episodes(policy, calibration["noise_scale"])
    yield 1
    all_gains = returns - _to_tensor(calibration["bc_returns"])
    gains = all_gains[:EPISODE_COUNT]
    member_gains = all_gains[EPISODE_COUNT:].view(-1, MEMBER_EPISODE_COUNT).mean(1)
    excess_mse = inputs.compute_action_mse(policy) - _to_tensor(calibration["bc_action_mse"])
    facts = ModelRolloutFacts(
        model_rollout=inputs.logged_return + gains.mean().item(),
        model_rollout_error=math.hypot(
            _compute_standard_error(gains),
            _compute_standard_error(member_gains),
            calibration["calibration_error"],
            MIN_RELATIVE_ERROR * inputs.return_scale,
        ),
        outside_fraction=outside_fraction,
        action_deviation=excess_mse.nan_to_num(MAX_ACTION_MSE).clamp_min(0).sqrt().tolist(),
    )
    return StageResult(metadata=facts)


def _to_tensor(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _compute_standard_error(samples: Tensor) -> float:
    return samples.std().item() / math.sqrt(len(samples))
