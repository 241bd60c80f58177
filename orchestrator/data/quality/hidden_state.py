"""Testing whether a history explains a dataset's actions much better than the observation does.

While it does not saturate, a PID controller's action is a linear function of a short history:
a[t] = a[t−1] + k0·e[t] + k1·e[t−1] + k2·e[t−2], for the error e. So this is a linear regression.
"""

from typing import NamedTuple

import numpy as np

from offsweep.data.dataset import Dataset, IndexArray
from offsweep.data.history import gather_histories
from offsweep.data.quality.action_noise import ActionNoiseEstimate
from offsweep.data.transitions import compute_episode_steps

MAX_EXTRA_LENGTH = 3
MAX_ROW_COUNT = 10_000
MIN_ROWS_PER_COMPONENT = 10
NEGLIGIBLE_ERROR = 1e-3
MIN_ERROR_RATIO = 5
# Without memory, smooth actions are also predictable from the previous ones. So the history must
# explain the noise that nearest neighbours show, or else reduce the error by this factor.
DECISIVE_ERROR_RATIO = 100


class HistorySuggestion(NamedTuple):
    """The errors are unexplained fractions of the action variance."""

    length: int
    error: float
    baseline_error: float


def suggest_history(
    dataset: Dataset, length: int, estimate: ActionNoiseEstimate
) -> HistorySuggestion | None:
    """Return a longer history that is much better than `length`, which gave `estimate`, if any."""
    max_length = length + MAX_EXTRA_LENGTH
    rows = _select_unsaturated_rows(dataset, max_length)
    errors = {
        candidate: _compute_regression_error(dataset, candidate, rows)
        for candidate in range(length, max_length + 1)
    }
    baseline_error = min(errors.pop(length), 1 - estimate.explained_fraction)
    required_error = max(
        estimate.noise_fraction / MIN_ERROR_RATIO, baseline_error / DECISIVE_ERROR_RATIO
    )
    required_error = min(required_error, baseline_error / MIN_ERROR_RATIO)
    best_error = min(errors.values())
    if baseline_error < NEGLIGIBLE_ERROR or best_error > required_error:
        return None
    # The shortest history that is nearly as good as the best.
    max_error = min(required_error, max(2 * best_error, NEGLIGIBLE_ERROR / 100))
    best_length = next(candidate for candidate in errors if errors[candidate] <= max_error)
    return HistorySuggestion(best_length, errors[best_length], baseline_error)


def _select_unsaturated_rows(dataset: Dataset, length: int) -> IndexArray:
    """Sample the rows whose history has no padding, and no action at the limit of its range."""
    actions = dataset.actions
    is_varying = np.ptp(actions, axis=0) > 0
    is_at_limit = ((actions == actions.min(0)) | (actions == actions.max(0)))[:, is_varying].any(1)
    has_saturated = np.convolve(is_at_limit, np.ones(length))[: len(dataset)] > 0
    rows = np.flatnonzero((compute_episode_steps(dataset.ends) >= length - 1) & ~has_saturated)
    return rows[:: len(rows) // MAX_ROW_COUNT + 1]


def _compute_regression_error(dataset: Dataset, length: int, rows: IndexArray) -> float:
    """Return the residual variance over the action variance, or 1 if `rows` are too few."""
    component_count = length * (dataset.obs_dim + dataset.action_dim)
    if len(rows) < MIN_ROWS_PER_COMPONENT * component_count:
        return 1
    inputs = gather_histories(dataset, length, rows).astype(np.float64)
    inputs = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-12)
    # As in `estimate_action_noise`, each action component is scaled by its range.
    actions = dataset.actions / (np.ptp(dataset.actions, axis=0) + 1e-12)
    targets = actions[rows] - actions[rows].mean(0, dtype=np.float64)
    residuals = targets - inputs @ np.linalg.lstsq(inputs, targets)[0]
    return float(residuals.var(0).sum() / actions.var(0, dtype=np.float64).sum())
