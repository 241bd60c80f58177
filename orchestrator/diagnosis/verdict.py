"""The rules that turn a critic's measurements into a verdict on its action gradient."""

import math
from typing import NamedTuple, TypedDict

from offsweep.data.dataset import NOISE_FRACTION_THRESHOLD

MIN_GRADIENT_RATIO = 1e-3  # Q ignores the action if ‖∇ₐQ‖ ≤ MIN_GRADIENT_RATIO · ‖∇ₛQ‖
MIN_COSINE_SIMILARITY = 0.5
# A trusted critic's rank correlation with the simulator is at least this fraction of a perfect
# critic's, the noise ceiling.
MIN_CEILING_FRACTION = 0.5
MIN_ABLATION_RATIO = 1.1  # removing the action input must raise the TD error by this factor

TRUSTED = "trusted"
NOT_TRUSTED = "not trusted"

# In the advice, α weights Q against the BC term in the actor's loss, and β weights the gradient
# penalty in the critic's.
ADVICE_USE_CRITIC = "Use it to improve on the BC policy, and confirm the gain on fresh seeds."
ADVICE_PREFER_BC = "Prefer the BC policy or a small α, and collect data with more action noise."
ADVICE_GET_EVIDENCE = (
    "Keep α small. To find out, collect data with random action noise, or provide a simulator."
)
ADVICE_EVALUATE_POLICY = "Keep α small, and compare the policy's return with the BC policy's."


class Verdict(NamedTuple):
    verdict: str
    reason: str
    advice: str


class CriticMeasurements(TypedDict):
    """The measurements that a verdict depends on, as defined in docs/diagnosis.md.

    A missing number is NaN, so every inequality with it is false.
    """

    action_slope: float  # mean ‖∇ₐQ‖
    state_slope: float  # mean ‖∇ₛQ‖
    twin_agreement: float  # cosine similarity of ∇ₐQ with the second critic's
    seed_agreement: float  # the same, with other seeds' critics
    refit_agreement: float  # the same, with a critic retrained on fewer episodes
    noise: float  # the fraction of the action variance that the observation does not explain
    has_log_probs: bool  # the dataset has log-probabilities, so its actions were randomised
    blind_ratio_low: float  # lower confidence limit of the TD error ratio, state-only to full
    truth_low: float  # confidence limits of the rank correlation with the simulator
    truth_high: float
    repeatability: float  # rank correlation between two simulations of the same perturbations
    repeatability_low: float  # its lower confidence limit


def decide_verdict(measurements: CriticMeasurements) -> Verdict:
    """Return the verdict from the simulator if that is conclusive, or else from the dataset."""
    if math.isnan(measurements["action_slope"]):
        reason = "The stage that measures the critic's gradients has not finished."
        return Verdict("not measured", reason, "Run diagnose again.")
    if measurements["action_slope"] <= MIN_GRADIENT_RATIO * measurements["state_slope"]:
        advice = "Lower β if it is above 0. Otherwise the actor will only imitate the dataset."
        return Verdict(NOT_TRUSTED, "The critic ignores its action input.", advice)
    return _decide_from_simulator(measurements) or _decide_from_dataset(measurements)


def compute_noise_ceiling(repeatability: float) -> float:
    """Return a perfect critic's correlation with the mean of two simulations (Spearman–Brown).

    `repeatability` is the correlation between the two. If it is not positive, return NaN.
    """
    return math.sqrt(2 * repeatability / (1 + repeatability)) if repeatability > 0 else math.nan


def _decide_from_simulator(measurements: CriticMeasurements) -> Verdict | None:
    """Return None if the simulator comparison is missing or inconclusive."""
    correlation_low, correlation_high = measurements["truth_low"], measurements["truth_high"]
    threshold = math.nan  # unless the simulations are repeatable; a comparison with NaN is false
    if measurements["repeatability_low"] > 0:
        threshold = MIN_CEILING_FRACTION * compute_noise_ceiling(measurements["repeatability"])
    if correlation_high < 0:
        reason = "In the simulator, the critic's action gradient has the wrong sign."
        return Verdict(NOT_TRUSTED, reason, ADVICE_PREFER_BC)
    if correlation_low >= threshold:
        reason = "The critic predicts the effect of action perturbations in the simulator."
        return Verdict(TRUSTED, reason, ADVICE_USE_CRITIC)
    if correlation_low > 0:
        reason = "The critic's predictions correlate positively with the simulator's returns."
        return Verdict("partly right", reason, ADVICE_EVALUATE_POLICY)
    if correlation_high < threshold:
        reason = "The critic is a poor predictor of action perturbations in the simulator."
        return Verdict(NOT_TRUSTED, reason, ADVICE_PREFER_BC)
    return None


def _decide_from_dataset(measurements: CriticMeasurements) -> Verdict:
    """Return the verdict from the measurements that need no simulator.

    Similar gradients alone never give TRUSTED, since critics can share the same bias.
    """
    was_simulated = not math.isnan(measurements["truth_low"])
    simulator_note = " The simulated returns were too noisy to decide." if was_simulated else ""
    advice = ADVICE_EVALUATE_POLICY if was_simulated else ADVICE_GET_EVIDENCE
    is_effect_identified = (
        measurements["noise"] >= NOISE_FRACTION_THRESHOLD
        and measurements["blind_ratio_low"] > MIN_ABLATION_RATIO
    )
    retrained_similarity = measurements["refit_agreement"]
    similarities = (
        measurements["twin_agreement"],
        measurements["seed_agreement"],
        retrained_similarity,
    )
    if is_effect_identified and retrained_similarity < -MIN_COSINE_SIMILARITY:
        reason = (
            "The dataset identifies the action's effect, and a retrained critic has the opposite "
            "action gradient."
        )
        return Verdict(NOT_TRUSTED, reason, "Retrain the critic for more steps.")
    if any(similarity < MIN_COSINE_SIMILARITY for similarity in similarities):
        reason = "Critics trained on the same dataset disagree on the action gradient's direction."
        return Verdict("inconsistent, and cannot tell", reason + simulator_note, advice)
    if not (is_effect_identified and retrained_similarity >= MIN_COSINE_SIMILARITY):
        reason = (
            "No measurement contradicts the critic, but the dataset does not identify the "
            "action's effect."
        )
        return Verdict("consistent, but cannot tell", reason + simulator_note, advice)
    if measurements["has_log_probs"]:
        reason = "Randomised actions identify the action's effect, and a retrained critic agrees."
        return Verdict(TRUSTED, reason, ADVICE_USE_CRITIC)
    reason = (
        "The actions vary and help to predict the return, but unobserved state could confound "
        "the actions and the return."
    )
    advice = "Trust the critic if the variation in the actions was random noise."
    return Verdict("supported by the logs", reason, advice)
