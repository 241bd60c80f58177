"""The rules that reject a `model_rollout` estimate, and that mark a policy as unsafe."""

import math
from statistics import fmean

from offsweep.algorithms.dynamics_settings import compute_trust_radii
from offsweep.policy_evaluation.facts import RunFacts

INTERVAL_STANDARD_ERRORS = 1.96  # the half-width of the interval
# An action component may deviate by its trust radius plus DEVIATION_MARGIN, which allows for an
# imprecise BC policy. Both are in standard deviations of the dataset's action.
DEVIATION_MARGIN = 0.15
UNSAFE_DEVIATION_RATIO = 1.5
MAX_OUTSIDE_FRACTION = 0.25
# These two are fractions of `return_scale`.
MAX_CALIBRATION_ERROR = 0.25
MAX_PREDICTED_LOSS = 0.25

UNIDENTIFIED = "the dataset does not identify the action's effect"
UNCALIBRATED = "the model does not reproduce the behaviour policy's return"
FAR_FROM_DATASET = "its actions are further from the dataset's than the data supports"
LEAVES_DATASET = f"over {MAX_OUTSIDE_FRACTION:.0%} of its steps in the model leave the dataset"
COLLAPSES = "its return collapses in the model"


def get_rollout_rejection_reason(facts: RunFacts) -> str:
    """Return why the `model_rollout` estimate in `facts` is unreliable, or "" if it is accepted."""
    if "disagreement" not in facts:
        return "the identifiability stage has no result"
    if not any(compute_trust_radii(facts["disagreement"])):
        return UNIDENTIFIED
    if not _is_calibrated(facts):
        return UNCALIBRATED
    if _compute_deviation_ratio(facts) > 1:
        return FAR_FROM_DATASET
    return LEAVES_DATASET if facts["outside_fraction"] > MAX_OUTSIDE_FRACTION else ""


def list_hazards(facts: RunFacts) -> list[str]:
    """Return the reasons why the policy is unsafe. It is empty if a stage has no result."""
    if not facts.keys() >= {"model_rollout", "disagreement"}:
        return []
    predicted_loss = facts["logged_return"] - facts["model_rollout"]
    collapses = predicted_loss > MAX_PREDICTED_LOSS * facts["return_scale"]
    is_far = _compute_deviation_ratio(facts) > UNSAFE_DEVIATION_RATIO
    hazards = {FAR_FROM_DATASET: is_far, COLLAPSES: collapses}
    return [hazard for hazard, applies in hazards.items() if applies]


def _is_calibrated(facts: RunFacts) -> bool:
    return abs(facts["calibration_error"]) <= MAX_CALIBRATION_ERROR * facts["return_scale"]


def _compute_deviation_ratio(facts: RunFacts) -> float:
    """Return the RMS over action components of deviation / the deviation that is allowed."""
    radii = compute_trust_radii(facts["disagreement"])
    pairs = zip(facts["action_deviation"], radii, strict=True)
    return math.sqrt(fmean((value / (radius + DEVIATION_MARGIN)) ** 2 for value, radius in pairs))
