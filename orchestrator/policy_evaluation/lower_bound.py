"""A lower confidence bound on a policy's improvement over the behaviour policy."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from offsweep.policy_evaluation.importance_sampling import (
    Float64Array,
    Trajectories,
    exponentiate_weights,
)

BET_FRACTIONS = 2.0 ** -np.arange(0.1, 11, 0.5)
"""The values of λ in `compute_mean_lower_bound`: a geometric grid within (0, 1)."""
LOG_BRACKET_MARGIN = 30
"""The search for log(bound) starts this far below log(smallest positive sample)."""


def compute_improvement_bound(trajectories: Trajectories, significance_level: float) -> float:
    """Return a lower bound on V(π) − V(β) that fails with probability ≤ `significance_level`.

    π is the evaluated policy, and β the behaviour policy. Each episode gives one sample of the
    improvement, Σₜ γᵗ (wₜ − 1) (rₜ − min_reward), where wₜ is the cumulative importance weight.

    It assumes that every reward lies within the range of the dataset's rewards. Rewards are shifted
    to be non-negative, so actions that the dataset does not cover can only lower the bound.
    """
    discounts, is_last_step = trajectories.discounts, trajectories.is_last_step
    last_timesteps = trajectories.timestep[is_last_step]
    # An episode that ends early is padded to the horizon with zero rewards, at its last weight.
    padding_discounts = (discounts.sum() - discounts.cumsum())[last_timesteps]
    has_padding = (last_timesteps < trajectories.timestep.max()).any()
    rewards = np.append(trajectories.reward, 0) if has_padding else trajectories.reward
    min_reward = rewards.min()
    min_improvement = -np.ptp(rewards) * discounts.sum()

    excess_weight = exponentiate_weights(trajectories.log_weight) - 1
    improvements = trajectories.sum_discounted(excess_weight * (trajectories.reward - min_reward))
    improvements -= excess_weight[is_last_step] * min_reward * padding_discounts
    shifted_improvements = (improvements - min_improvement).clip(min=0)
    shifted_bound = compute_mean_lower_bound(shifted_improvements, significance_level)
    return float(min_improvement + shifted_bound)


def compute_mean_lower_bound(samples: Float64Array, significance_level: float) -> float:
    """Return the betting lower bound (Waudby-Smith and Ramdas, 2024) on a non-negative mean.

    If the true mean is at most m, then Π (1 + λ (sample / m − 1)), which the paper calls wealth,
    has expectation at most 1 for each λ. So by Markov's inequality, m is rejected if the wealth,
    averaged over BET_FRACTIONS, reaches 1 / significance_level. The bound is the largest such m.
    """

    def compute_rejection_margin(log_mean: float) -> float:
        """Return log(wealth · significance_level), positive if m = exp(log_mean) is rejected."""
        log_wealths = np.log1p(BET_FRACTIONS[:, None] * (samples / np.exp(log_mean) - 1)).sum(1)
        log_mean_wealth = logsumexp(log_wealths, b=1 / len(BET_FRACTIONS))
        return float(log_mean_wealth + np.log(significance_level))

    if not samples.any():
        return 0.0
    log_low = np.log(samples[samples > 0].min()) - LOG_BRACKET_MARGIN
    log_high = np.log(samples.mean())
    if compute_rejection_margin(log_low) > 0:
        return float(np.exp(brentq(compute_rejection_margin, log_low, log_high)))
    return 0.0
