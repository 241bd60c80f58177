"""The off-policy evaluation (OPE) stages, which estimate a policy's discounted return.

Every stage sums the first `OPEInputs.horizon` steps, so that their estimates are comparable. Each
`yield` reports the completed fraction of the stage. `facts.py` defines the keys of the results.
FQE is fitted Q evaluation. The stage setting `risk` is a bound's significance level.
"""

import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from offsweep.algorithms import episodes, fqe, gaussian, losses
from offsweep.algorithms.learner import CLIPPED_ACTION_THRESHOLD, Learner, State, Task
from offsweep.algorithms.networks import act, apply_in_chunks
from offsweep.policy import Policy
from offsweep.policy_evaluation.facts import (
    FQEFacts,
    HoldoutBoundFacts,
    ImportanceSamplingFacts,
    TrueValueFacts,
)
from offsweep.policy_evaluation.importance_sampling import (
    Trajectories,
    compute_estimates,
    compute_standard_errors,
    compute_weight_diagnostics,
)
from offsweep.policy_evaluation.lower_bound import compute_improvement_bound
from offsweep.runners import preprocessing
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.runners.dataset_cache import load_shared_columns
from offsweep.runners.evaluation import restore_environment
from offsweep.runners.retraining import build_subset_learner
from offsweep.runners.training_state import load_parent_weights
from offsweep.simulation.simulator import Simulator
from offsweep.storage.artifact_names import POLICY_FILENAME

# A true value averages SIMULATION_STEP_BUDGET // horizon episodes, clipped to the range below.
SIMULATION_STEP_BUDGET = 30_000
MIN_SIMULATED_EPISODES, MAX_SIMULATED_EPISODES = 30, 1000
ACTION_MSE_SAMPLE_SIZE = 20_000  # rows


class OPEInputs:
    """The evaluated policy and the normalised dataset of an OPE stage."""

    def __init__(self, context: StageContext) -> None:
        rng = np.random.default_rng(context.node.rng_seed)
        columns, _ = load_shared_columns(context)
        self.task = preprocessing.create_task(columns, context.node.settings, parents={}, rng=rng)
        self._actor = load_parent_weights(context, "policy")["actor"]
        ends, terminal = self.task.ends, self.task.data["terminal"]
        self.gamma: float = self.task.settings["gamma"]
        self.horizon = fqe.infer_horizon(ends, terminal, self.gamma)
        self.timestep = episodes.get_timesteps(ends)
        # An episode that is truncated before the horizon has an unknown return, so it is excluded.
        is_terminal_or_at_horizon = (terminal > 0) | (self.timestep >= self.horizon - 1)
        is_in_complete_episode = is_terminal_or_at_horizon[episodes.get_last_rows(ends)]
        # Shape (row_count,): True on the rows that count towards a return.
        self.is_included = is_in_complete_episode & (self.timestep < self.horizon)

    @cached_property
    def behaviour_noise_std(self) -> float | None:
        """The standard deviation of a Gaussian with the behaviour policy's entropy.

        It is rounded to two significant digits. None if the dataset has no log-probabilities.
        """
        log_probs = self.task.log_probs
        if log_probs is None:
            return None
        is_unclipped = (self.task.data["action"].abs() < CLIPPED_ACTION_THRESHOLD).all(1)
        if is_unclipped.any():
            log_probs = log_probs[is_unclipped]
        entropy = -log_probs.double().mean()
        std = (entropy / self.task.action_dim).exp() / math.sqrt(2 * math.pi * math.e)
        return float(f"{std.clamp(1e-6, 10):.2g}")

    @property
    def added_noise_std(self) -> float:
        """The standard deviation of the noise that gives the deterministic policy a density."""
        return self.task.settings["noise"] or self.behaviour_noise_std or 0.0

    def compute_actions(self, obs: Tensor) -> Tensor:
        """Return the deterministic policy's normalised actions, of shape (len(obs), action_dim)."""
        return apply_in_chunks(partial(act, self._actor), obs)

    def build_trajectories(self, row_mask: Tensor) -> tuple[Trajectories, Tensor]:
        """Return the masked rows as trajectories with Q = V = 0, and the policy's mean actions."""
        assert self.task.log_probs is not None
        data = self.task.data
        mean_actions = self.compute_actions(data["obs"][row_mask])
        std = torch.tensor(self.added_noise_std)
        policy_log_probs = gaussian.compute_log_prob(data["action"][row_mask], mean_actions, std)
        log_ratio = policy_log_probs.double() - self.task.log_probs[row_mask]
        reward = data["reward"][row_mask].double().numpy()
        trajectories = Trajectories(
            gamma=self.gamma,
            timestep=self.timestep[row_mask].numpy(),
            reward=reward,
            log_ratio=log_ratio.numpy(),
            q_value=np.zeros_like(reward),
            state_value=np.zeros_like(reward),
        )
        return trajectories, mean_actions


def estimate_fqe_value(context: StageContext) -> StageGenerator:
    """Average FQE's Q over the dataset's initial states, and measure the rest of `FQEFacts`."""
    inputs = OPEInputs(context)
    fqe_state = load_parent_weights(context, "fqe")
    data = inputs.task.data
    initial_obs = data["obs"][inputs.timestep == 0]
    remaining_fraction = torch.ones(len(initial_obs))  # at timestep 0, the whole horizon remains
    initial_actions = inputs.compute_actions(initial_obs)
    scaled_q = _compute_scaled_q(fqe_state, initial_obs, remaining_fraction, initial_actions)
    fqe_estimate = scaled_q.mean() * _get_reward_scale(fqe_state)
    yield 0.5

    # Rows are sampled in proportion to their discount, so that out-of-distribution actions at the
    # start of a long episode weigh as much in the MSE as they do in the value.
    discounts = inputs.gamma ** inputs.timestep.double() * inputs.is_included
    probabilities = (discounts / discounts.sum()).numpy()
    row_indices = inputs.task.rng.choice(len(discounts), ACTION_MSE_SAMPLE_SIZE, p=probabilities)
    rows = torch.from_numpy(row_indices)
    action_errors = inputs.compute_actions(data["obs"][rows]) - data["action"][rows]
    action_mse = action_errors.square().mean().item()
    action_variance = max(1e-12, data["action"].var(0, correction=0).mean().item())

    total_discounted_return = (discounts * data["reward"]).sum().item()
    episode_count = int((inputs.timestep[inputs.is_included] == 0).sum())
    discount_sum = fqe.compute_effective_horizon(inputs.gamma, inputs.horizon)
    min_return = discount_sum * data["reward"].min().clamp_max(0).item()
    max_return = discount_sum * data["reward"].max().clamp_min(0).item()
    noise_std = inputs.behaviour_noise_std
    gaps = _compute_bellman_gaps(inputs, fqe_state)
    facts = FQEFacts(
        fqe=fqe_estimate.item(),
        horizon=inputs.horizon,
        episodes=episode_count,
        logged_value=total_discounted_return / episode_count,  # the behaviour policy's value
        possible=[min_return, max_return],
        stray=action_mse / action_variance,
        stated_noise=None if noise_std is None else noise_std**2 / action_variance,
        bellman_gap=gaps.mean().item(),
        bellman_gap_error=gaps.std(correction=0).item() / math.sqrt(episode_count),
        value_scale=(discounts * data["reward"].abs()).sum().item() / episode_count,
    )
    return StageResult(metadata=facts)


def _compute_bellman_gaps(inputs: OPEInputs, fqe_state: State) -> Tensor:
    """Return Σₜ γᵗ δₜ for each included episode, where δₜ is FQE's TD error.

    Under the evaluated policy, its mean is the true value minus FQE's estimate.
    """
    batch = {name: column[inputs.is_included] for name, column in inputs.task.data.items()}
    timestep = inputs.timestep[inputs.is_included]

    def compute_q(obs: Tensor, timesteps: Tensor, actions: Tensor) -> Tensor:
        remaining = fqe.compute_remaining_fraction(timesteps, inputs.gamma, inputs.horizon)
        return _compute_scaled_q(fqe_state, obs, remaining, actions) * _get_reward_scale(fqe_state)

    next_q = compute_q(batch["next_obs"], timestep + 1, inputs.compute_actions(batch["next_obs"]))
    target = losses.compute_bellman_target(batch, next_q, torch.tensor(inputs.gamma))
    td_errors = (target - compute_q(batch["obs"], timestep, batch["action"])).double()
    is_first = timestep == 0
    return episodes.compute_discounted_sum(td_errors, inputs.gamma, is_first.roll(-1))[is_first]


def estimate_by_importance_sampling(context: StageContext) -> StageGenerator:
    """Compute the importance sampling estimates and bound. The doubly robust one uses FQE's Q."""
    inputs = OPEInputs(context)
    fqe_state = load_parent_weights(context, "fqe")
    row_mask = inputs.is_included
    trajectories, mean_actions = inputs.build_trajectories(row_mask)
    obs = inputs.task.data["obs"][row_mask]
    remaining_fraction = fqe.compute_remaining_fraction(
        inputs.timestep[row_mask], inputs.gamma, inputs.horizon
    )
    noise = torch.from_numpy(inputs.task.rng.standard_normal(mean_actions.shape, np.float32))
    noise *= inputs.added_noise_std
    yield 0.3

    def compute_q(actions: Tensor) -> Tensor:
        scaled_q = _compute_scaled_q(fqe_state, obs, remaining_fraction, actions)
        return scaled_q * _get_reward_scale(fqe_state)

    dataset_q = compute_q(inputs.task.data["action"][row_mask])
    # V(s) is estimated from an antithetic pair of the noisy policy's actions.
    q_plus = compute_q((mean_actions + noise).clamp(-1, 1))
    q_minus = compute_q((mean_actions - noise).clamp(-1, 1))
    trajectories = replace(
        trajectories,
        q_value=dataset_q.double().numpy(),
        state_value=(q_plus + q_minus).double().numpy() / 2,
    )
    yield 0.8

    facts: ImportanceSamplingFacts = {
        **compute_estimates(trajectories),
        **compute_weight_diagnostics(trajectories),
        **compute_standard_errors(trajectories),
        "least_gain": compute_improvement_bound(trajectories, context.node.settings["risk"]),
        "added_noise": inputs.added_noise_std,
    }
    return StageResult(metadata=facts)


def build_holdout_learner(task: Task) -> Learner:
    """Build the policy's original learner, to train on every episode except the held-out ones."""
    return build_subset_learner(task, ~_get_holdout_mask(task))


def compute_holdout_bound(context: StageContext) -> StageGenerator:
    """Compute the improvement bound of a retrained policy on its held-out episodes."""
    inputs = OPEInputs(context)
    # `row_mask` is never empty: `passes_in_sample_test` required at least 30 episodes. Half of
    # all episodes are held out, and `is_included` drops at most 10% of all episodes plus the last
    # one (see `fqe.infer_horizon`).
    row_mask = inputs.is_included & _get_holdout_mask(inputs.task)
    trajectories, _ = inputs.build_trajectories(row_mask)
    yield 1
    bound = compute_improvement_bound(trajectories, context.node.settings["risk"])
    return StageResult(metadata=HoldoutBoundFacts(held_out_gain=bound))


def simulate_true_values(context: StageContext) -> StageGenerator:
    """Estimate the deterministic policy's value from simulated episodes.

    If the dataset has `log_probs`, also estimate the value of the noisy policy that importance
    sampling evaluates.
    """
    inputs = OPEInputs(context)
    policy = Policy.from_bytes(context.read_parent_file("policy", POLICY_FILENAME))
    environment = replace(
        restore_environment(context.node.settings), max_episode_steps=inputs.horizon
    )
    episode_count = int(
        np.clip(
            SIMULATION_STEP_BUDGET // inputs.horizon, MIN_SIMULATED_EPISODES, MAX_SIMULATED_EPISODES
        )
    )
    discounts = inputs.gamma ** np.arange(inputs.horizon)
    has_log_probs = inputs.task.log_probs is not None
    noise_stds = [0.0, inputs.added_noise_std] if has_log_probs else [0.0]
    means, standard_errors = [], []
    for noise_std in noise_stds:
        with Simulator(environment, noise_std) as simulator:
            rollouts = simulator.generate_episodes(policy, context.node.rng_seed, episode_count)
            returns = np.array(
                [rollout.rewards @ discounts[: len(rollout.rewards)] for rollout in rollouts]
            )
        if not np.isfinite(returns).all():
            reason = "the simulator gave returns that were not finite"
            return StageResult(metadata=TrueValueFacts(left_out=reason))
        means.append(float(returns.mean()))
        standard_errors.append(float(returns.std(ddof=1) / np.sqrt(episode_count)))
        yield len(means) / 2
    facts = TrueValueFacts(truth=means[0], truth_error=standard_errors[0])
    if has_log_probs:
        facts["noisy_truth"] = means[1]
        facts["noisy_truth_error"] = standard_errors[1]
    return StageResult(metadata=facts)


def _get_holdout_mask(task: Task) -> Tensor:
    """Return a mask of shape (row_count,) that is True in the odd-numbered episodes."""
    return episodes.get_episode_indices(task.ends) % 2 == 1


def _compute_scaled_q(
    fqe_state: State, obs: Tensor, remaining_fraction: Tensor, actions: Tensor
) -> Tensor:
    """Return FQE's Q in units of its reward scale, with shape (len(obs),).

    `remaining_fraction` is (1 − γ^(horizon − t)) / (1 − γ^horizon), for each row's timestep t.
    """
    return apply_in_chunks(
        partial(fqe.compute_q, fqe_state["q_target"]), obs, remaining_fraction, actions
    )


def _get_reward_scale(fqe_state: State) -> Tensor:
    """Return the divisor that FQE applied to the rewards, which its state stores as "unit"."""
    return fqe_state["unit"][0]
