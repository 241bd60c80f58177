"""The rules that reject unreliable off-policy estimates, and the policy improvement verdict.

The improvement bound is a lower confidence bound on the policy's value minus the behaviour
policy's. `facts` stores it as `least_gain` for the training episodes, and as `held_out_gain` for
the held-out ones. `RunFacts` and its base classes define the other keys.
"""

import math

from offsweep.data.dataset import NOISE_FRACTION_THRESHOLD
from offsweep.policy_evaluation.facts import RunFacts
from offsweep.policy_evaluation.rollout_reliability import get_rollout_rejection_reason

SIGNIFICANCE_LEVEL = 0.05
MIN_EFFECTIVE_SAMPLE_SIZE = 30  # episodes
MIN_MEAN_WEIGHT, MAX_MEAN_WEIGHT = 0.5, 2.0  # an importance weight's expected value is 1
# Fitted Q evaluation (FQE) is rejected if the MSE between the policy's and the dataset's actions
# exceeds NOISE_FRACTION_THRESHOLD + MAX_MSE_PER_*_VARIANCE · the behaviour policy's noise variance.
# The MSE and the noise variance are fractions of the action variance. A policy that is k standard
# deviations from the behaviour policy's mean has an MSE of (1 + k²) · noise variance.
MAX_MSE_PER_RECORDED_VARIANCE = 5  # k = 2, if log-probabilities give the noise variance
MAX_MSE_PER_ESTIMATED_VARIANCE = 2  # k = 1, if it is estimated from the actions
# On nearly deterministic actions, the log-probabilities are rejected as inconsistent if
# recorded noise variance / estimated noise variance exceeds this ratio.
MAX_RECORDED_NOISE_RATIO = 10
# FQE may lie outside the possible returns by (max_return − min_return) / RETURN_RANGE_DIVISOR.
RETURN_RANGE_DIVISOR = 10
# FQE has not converged if |bellman_gap| exceeds this fraction of `value_scale`, plus two standard
# errors.
MAX_BELLMAN_GAP = 0.1

WEIGHT_KINDS = {
    "is": "episode",
    "snis": "episode",
    "pdis": "decision",
    "snpdis": "decision",
    "dr": "decision",
    "least_gain": "decision",
}
"""Estimator → its importance weights: per-trajectory ("episode") or per-decision ("decision")."""

YES = "yes"
CANNOT_TELL = "cannot tell"

# Rejection reasons.
DETERMINISTIC_BEHAVIOUR = (
    "the behaviour policy is deterministic, so importance sampling is undefined"
)
MISSING_LOG_PROBS = (
    "the behaviour policy is deterministic or its action probabilities were not recorded, so "
    "importance sampling is undefined"
)
INCONSISTENT_LOG_PROBS = (
    "the behaviour policy is deterministic, although the dataset's log-probabilities imply noise"
)
OUT_OF_DISTRIBUTION = "the policy's actions are out of distribution, so FQE must extrapolate"
FQE_OUT_OF_RANGE = (
    "FQE diverged beyond the range of possible returns, as it can on out-of-distribution actions"
)
FQE_NOT_CONVERGED = "FQE has not converged, as its TD errors are biased; increase its `steps`"
FQE_NOT_TESTED = "FQE's convergence has not been tested; run `ope` again"


def get_dataset_rejection_reason(facts: RunFacts) -> str:
    """Return why importance sampling is undefined on the run's dataset, or "" if it is defined."""
    estimated_noise = facts.get("noise", math.nan)
    # `stated_noise` is the noise variance that the log-probabilities imply. A selection run of
    # `tune` lacks `has_log_probs`, so the presence of `stated_noise` decides instead.
    if not facts.get("has_log_probs", "stated_noise" in facts):
        return (
            DETERMINISTIC_BEHAVIOUR
            if estimated_noise < NOISE_FRACTION_THRESHOLD
            else MISSING_LOG_PROBS
        )
    recorded_noise = facts.get("stated_noise") or 0
    min_consistent_noise = min(NOISE_FRACTION_THRESHOLD, recorded_noise / MAX_RECORDED_NOISE_RATIO)
    return INCONSISTENT_LOG_PROBS if estimated_noise < min_consistent_noise else ""


def get_rejection_reason(estimator: str, facts: RunFacts) -> str:
    """Return why the run's estimate by `estimator` is unreliable, or "" if it is accepted."""
    if estimator in WEIGHT_KINDS and (dataset_reason := get_dataset_rejection_reason(facts)):
        return dataset_reason
    if estimator not in facts:
        return "the estimator's stage has no result"
    if estimator == "fqe":
        return _get_fqe_rejection_reason(facts)
    if estimator == "model_rollout":
        return get_rollout_rejection_reason(facts)
    return _get_weight_rejection_reason(estimator, facts)


def passes_in_sample_test(facts: RunFacts) -> bool:
    """Return whether the improvement bound is reliable and non-negative on the training data."""
    is_non_negative = facts.get("least_gain", -math.inf) >= 0
    return is_non_negative and not _get_weight_rejection_reason("least_gain", facts)


def decide_verdict(facts: RunFacts) -> str:
    """Return YES if the policy is shown to be at least as good as the behaviour policy."""
    passes_holdout_test = facts.get("held_out_gain", -math.inf) >= 0
    passes_both_tests = passes_in_sample_test(facts) and passes_holdout_test
    return YES if passes_both_tests and not get_dataset_rejection_reason(facts) else CANNOT_TELL


def _get_fqe_rejection_reason(facts: RunFacts) -> str:
    min_return, max_return = facts["possible"]
    tolerance = (max_return - min_return) / RETURN_RANGE_DIVISOR
    if not min_return - tolerance <= facts["fqe"] <= max_return + tolerance:
        return FQE_OUT_OF_RANGE
    dataset_reason = get_dataset_rejection_reason(facts)
    noise_allowance = 0.0
    if not dataset_reason:
        noise_allowance = MAX_MSE_PER_RECORDED_VARIANCE * (facts.get("stated_noise") or 0)
    elif dataset_reason == MISSING_LOG_PROBS:
        noise_allowance = MAX_MSE_PER_ESTIMATED_VARIANCE * facts.get("noise", 0)
    relative_action_mse = facts["stray"]
    if relative_action_mse > NOISE_FRACTION_THRESHOLD + noise_allowance:
        return OUT_OF_DISTRIBUTION
    if "bellman_gap" not in facts:  # version 1 of the stage did not measure it
        return FQE_NOT_TESTED
    max_gap = MAX_BELLMAN_GAP * facts["value_scale"] + 2 * facts["bellman_gap_error"]
    return FQE_NOT_CONVERGED if abs(facts["bellman_gap"]) > max_gap else ""


def _get_weight_rejection_reason(estimator: str, facts: RunFacts) -> str:
    if WEIGHT_KINDS[estimator] == "episode":
        sample_size, mean_weight = facts["episode_ess"], facts["episode_weight"]
    else:
        sample_size, mean_weight = facts["decision_ess"], facts["decision_weight"]
    if sample_size < MIN_EFFECTIVE_SAMPLE_SIZE:
        return f"the effective sample size is below {MIN_EFFECTIVE_SAMPLE_SIZE} episodes"
    if not MIN_MEAN_WEIGHT <= mean_weight <= MAX_MEAN_WEIGHT:
        return "the mean importance weight is far from 1, so the dataset does not cover the policy"
    return ""
