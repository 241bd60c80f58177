"""The metadata ("facts") that the OPE stages store. The keys are part of the store's format.

Every key is optional, because `RunFacts` merges the facts of whichever stages have a result.
"""

from typing import TypedDict

# `is` is importance sampling, `sn` self-normalised, `pd` per-decision, and `dr` doubly robust.
# The functional syntax is needed because `is` is a keyword.
Estimates = TypedDict(
    "Estimates",
    {"is": float, "snis": float, "pdis": float, "snpdis": float, "dr": float},
    total=False,
)


class StandardErrors(TypedDict, total=False):
    is_error: float
    snis_error: float
    pdis_error: float
    snpdis_error: float
    dr_error: float


class WeightDiagnostics(TypedDict, total=False):
    """The importance weights' effective sample size (`*_ess`) and mean (`*_weight`).

    `episode_*` is for the per-trajectory weights, and `decision_*` for the per-decision weights.
    """

    episode_ess: float
    episode_weight: float
    decision_ess: float
    decision_weight: float


class ImportanceSamplingFacts(Estimates, WeightDiagnostics, StandardErrors, total=False):
    least_gain: float
    """A lower confidence bound on the policy's value minus the behaviour policy's value."""
    added_noise: float
    """The standard deviation of the Gaussian noise added to the policy's normalised actions."""


class FQEFacts(TypedDict, total=False):
    fqe: float
    """The fitted Q evaluation (FQE) estimate of the policy's value."""
    horizon: int
    """The number of steps in a return: a policy's value is the mean of Σₜ γᵗ rₜ for t < horizon."""
    episodes: int
    """The number of episodes that terminate or reach the horizon."""
    logged_value: float
    """The behaviour policy's value: the mean discounted return of those episodes."""
    possible: list[float]
    """The lowest and the highest return that the dataset's rewards allow."""
    stray: float
    """The MSE between the policy's and the dataset's actions, divided by the action variance."""
    stated_noise: float | None
    """The noise variance that the dataset's log-probabilities imply, divided by the action
    variance."""
    bellman_gap: float
    """The mean over episodes of Σₜ γᵗ δₜ, where δ is FQE's TD error. It is 0 at convergence."""
    bellman_gap_error: float
    """The standard error of `bellman_gap`."""
    value_scale: float
    """As `logged_value`, for the rewards' absolute values."""


class CalibrationFacts(TypedDict, total=False):
    rollout_horizon: int
    """The maximum number of steps in an episode of `model_rollout`."""
    logged_return: float
    """The mean undiscounted return of the dataset's episodes that terminate or are that long."""
    return_scale: float
    """The same, for the rewards' absolute values."""
    noise_scale: float
    """The multiple of the ensemble's held-out residuals that rollouts add to each step."""
    calibration_error: float
    """The reference BC policy's mean return in the ensemble, minus the dataset's."""
    bc_returns: list[float]
    bc_action_mse: list[float]
    """That policy's `Rollouts.returns`, and its `RolloutInputs.compute_action_mse`."""


class ModelRolloutFacts(TypedDict, total=False):
    model_rollout: float
    """The estimate of the policy's undiscounted return."""
    model_rollout_error: float
    """Its standard error, from sampling, the members' differences and `calibration_error`."""
    outside_fraction: float
    """The fraction of its steps in the ensemble that are outside the dataset."""
    action_deviation: list[float]
    """Per action component, √(the policy's action MSE − `bc_action_mse`)."""


class HoldoutBoundFacts(TypedDict, total=False):
    held_out_gain: float
    """As `least_gain`, for the policy retrained on half of the episodes, using the other half."""


class TrueValueFacts(TypedDict, total=False):
    truth: float
    truth_error: float
    """The deterministic policy's Monte Carlo value in the simulator, and its standard error."""
    noisy_truth: float
    noisy_truth_error: float
    """The same, for the policy with Gaussian action noise of standard deviation `added_noise`."""
    left_out: str
    """Why the true value could not be computed. If it is present, the other keys are absent."""


class RunFacts(
    FQEFacts,
    ImportanceSamplingFacts,
    HoldoutBoundFacts,
    TrueValueFacts,
    CalibrationFacts,
    ModelRolloutFacts,
    total=False,
):
    """The merged facts of one run's OPE stages, and of its dataset."""

    has_log_probs: bool
    disagreement: list[float]
    """From `IdentifiabilityMetadata`."""
    noise: float
    """The estimated fraction of the action variance that the observation does not explain."""
