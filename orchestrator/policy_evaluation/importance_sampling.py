"""Importance sampling (Precup, Sutton and Singh, 2000) and doubly robust estimation (Jiang and Li,
2016). Importance weights are kept in log space until they are used."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

import numpy as np
from numpy.typing import NDArray

from offsweep.policy_evaluation.facts import Estimates, StandardErrors, WeightDiagnostics

Float64Array = NDArray[np.float64]

MAX_LOG_WEIGHT = 200.0  # keeps sums of squares finite; an estimate with such a weight is rejected
JACKKNIFE_GROUPS = 20


@dataclass(frozen=True)
class Trajectories:
    """Concatenated episodes of the behaviour policy β. Each array field has shape (row_count,)."""

    gamma: float
    timestep: NDArray[np.int64]
    """The row's index within its episode, from 0."""
    reward: Float64Array
    log_ratio: Float64Array
    """log π(a | s) − log β(a | s), where π is the evaluated policy."""
    q_value: Float64Array
    """Q(s, a) from a model that may be inaccurate: the doubly robust control variate."""
    state_value: Float64Array
    """An unbiased estimate of that model's V(s): the mean of Q(s, a) over π's actions."""

    @cached_property
    def episode_index(self) -> NDArray[np.int64]:
        return np.asarray(np.cumsum(self.timestep == 0) - 1)

    @cached_property
    def is_last_step(self) -> NDArray[np.bool_]:
        return np.equal(np.roll(self.timestep, -1), 0)

    @cached_property
    def log_weight(self) -> Float64Array:
        """log wₜ: the sum of `log_ratio` over the episode, up to and including each row."""
        cumulative_sum = np.cumsum(self.log_ratio)
        sum_before_episode: Float64Array = (cumulative_sum - self.log_ratio)[self.timestep == 0]
        return cumulative_sum - sum_before_episode[self.episode_index]

    @cached_property
    def discounts(self) -> Float64Array:
        """γᵗ for each timestep t of the longest episode."""
        return self.gamma ** np.arange(self.timestep.max() + 1.0)

    def sum_discounted(self, values: Float64Array) -> Float64Array:
        """Return Σₜ γᵗ · valuesₜ for each episode, from `values` of shape (row_count,)."""
        discounted_values = self.discounts[self.timestep] * values
        return np.bincount(self.episode_index, discounted_values).astype(float)

    def compute_log_weight_sums(self, power: int = 1) -> Float64Array:
        """Return log Σᵢ wᵢₜᵖ for each timestep t, where i indexes episodes and p is `power`.

        An episode that has ended before t contributes its last weight.
        """
        # In log space, ended_sums[t] sums the last weights of the episodes of length exactly t.
        active_sums, ended_sums = np.full((2, len(self.discounts) + 1), -np.inf)
        log_powers = power * self.log_weight
        episode_lengths = self.timestep[self.is_last_step] + 1
        np.logaddexp.at(active_sums, self.timestep, log_powers)
        np.logaddexp.at(ended_sums, episode_lengths, log_powers[self.is_last_step])
        return np.logaddexp(active_sums, np.logaddexp.accumulate(ended_sums))[:-1]

    def select_rows(self, row_mask: NDArray[np.bool_]) -> Self:
        return replace(
            self,
            timestep=self.timestep[row_mask],
            reward=self.reward[row_mask],
            log_ratio=self.log_ratio[row_mask],
            q_value=self.q_value[row_mask],
            state_value=self.state_value[row_mask],
        )


def exponentiate_weights(log_weight: Float64Array) -> Float64Array:
    """Return exp(log_weight), with the exponent clipped at MAX_LOG_WEIGHT."""
    return np.exp(np.minimum(log_weight, MAX_LOG_WEIGHT))


def compute_estimates(trajectories: Trajectories) -> Estimates:
    """Estimate π's discounted return, with each estimator of `Estimates`.

    The self-normalised ones (`snis`, `snpdis`) are biased but consistent; the rest are unbiased.
    """
    reward, log_weight = trajectories.reward, trajectories.log_weight
    is_last_step = trajectories.is_last_step
    returns = trajectories.sum_discounted(reward)
    weight = exponentiate_weights(log_weight)
    previous_weight = exponentiate_weights(log_weight - trajectories.log_ratio)
    log_weight_sums = trajectories.compute_log_weight_sums()
    normalised_weight = np.exp(log_weight - log_weight_sums[trajectories.timestep])
    normalised_final_weight = np.exp(log_weight[is_last_step] - log_weight_sums[-1])
    doubly_robust_terms = (
        weight * (reward - trajectories.q_value) + previous_weight * trajectories.state_value
    )
    return {
        "is": float((weight[is_last_step] * returns).mean()),
        "snis": float(normalised_final_weight @ returns),
        "pdis": float(trajectories.sum_discounted(weight * reward).mean()),
        "snpdis": float(trajectories.sum_discounted(normalised_weight * reward).sum()),
        "dr": float(trajectories.sum_discounted(doubly_robust_terms).mean()),
    }


def compute_standard_errors(trajectories: Trajectories) -> StandardErrors:
    """Return each estimator's standard error, by a jackknife over groups of episodes.

    The result is empty if there is only one episode.
    """
    group_count = min(JACKKNIFE_GROUPS, trajectories.episode_index[-1] + 1)
    if group_count < 2:
        return {}
    group_indices = trajectories.episode_index % group_count
    replicates: dict[str, list[float]] = {}
    for group in range(group_count):
        estimates = compute_estimates(trajectories.select_rows(group_indices != group))
        for estimator, estimate in estimates.items():
            replicates.setdefault(estimator, []).append(cast(float, estimate))
    standard_errors = {
        f"{estimator}_error": float(np.std(values) * np.sqrt(group_count - 1))
        for estimator, values in replicates.items()
    }
    return cast(StandardErrors, standard_errors)


def compute_weight_diagnostics(trajectories: Trajectories) -> WeightDiagnostics:
    """Return the effective sample size (Σw)² / Σw², in episodes, and the mean weight, ideally 1.

    Both are computed for each timestep t. `episode_*` are those of the last timestep. `decision_*`
    average over timesteps with weights dₜ = γᵗ / Σₜ γᵗ: the sample size is the harmonic mean
    1 / Σₜ (dₜ / sample sizeₜ), and the mean weight is Σₜ dₜ · mean weightₜ.
    """
    log_weight_sums = trajectories.compute_log_weight_sums()
    log_squared_weight_sums = trajectories.compute_log_weight_sums(power=2)
    sample_sizes = np.exp(2 * log_weight_sums - log_squared_weight_sums)
    episode_count = trajectories.is_last_step.sum()
    mean_weights = exponentiate_weights(log_weight_sums) / episode_count
    normalised_discounts = trajectories.discounts / trajectories.discounts.sum()
    return WeightDiagnostics(
        episode_ess=float(sample_sizes[-1]),
        episode_weight=float(mean_weights[-1]),
        decision_ess=float(1 / (normalised_discounts / sample_sizes).sum()),
        decision_weight=float(normalised_discounts @ mean_weights),
    )
