"""Finding transitions whose next observation does not follow from their observation and action.

A linear dynamics model predicts each next observation, and a jump is a transition with an outlying
residual. A contact or an impulse changes velocities abruptly, but only a reset also changes the
smoothest observation components, such as positions, so only those components are scored.

A transition's score is the k-th largest of |residual| / `DynamicsModel.scale` over the scored
components, where k is `DynamicsModel.min_jump_component_count`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offsweep.data.dataset import BoolArray, IndexArray
from offsweep.policy import Array

MIN_ROW_COUNT = 50
MIN_ROWS_PER_INPUT = 4  # a fit needs this many rows for each observation and action dimension
SAMPLE_SIZE = 5000  # rows
MIN_DISTINCT_VALUES = 16  # a component with fewer is discrete, and is not scored
CHUNK_SIZE = 8192  # rows
# Up to this obs_dim, the model has quadratic features: a small observation often holds an angle's
# cosine and sine, whose dynamics are not linear.
MAX_QUADRATIC_OBS_DIM = 6
INLIER_FRACTION = 0.85  # of the rows; each fit excludes the rest, which have the largest errors
TRIMMING_ITERATIONS = 3
RIDGE_PENALTY = 1e-4
TAIL_QUANTILE = 0.98
MIN_SCALE = 0.01  # standard deviations; keeps the score of an exactly predicted component finite
MIN_JUMP_SCORE = 10.0
MIN_CHANGE_RATIO = 1.5  # a jump's |next_obs − obs| exceeds both adjacent rows' by this factor
# A restart is a transition that ends near the median initial observation. That is evidence of a
# reset in itself, so a restart counts as a jump at a lower score than MIN_JUMP_SCORE.
MIN_RESTART_SCORE = 3.0
RESTART_DISTANCE_RATIO = 4.0  # a restart reduces the distance to that observation by this factor
MIN_RESTART_OBS_DIM = 8  # fewer components can match the initial observation by chance


@dataclass(frozen=True)
class TransitionArrays:
    """Row-aligned arrays of shape (row_count, dim), and masks of shape (row_count,)."""

    observations: Array
    actions: Array
    next_observations: Array
    is_transition: BoolArray
    """True where the dataset claims that the next observation follows from this row."""
    ends: BoolArray
    """True on the last row of each episode."""


@dataclass(frozen=True)
class DynamicsModel:
    """A linear model of the next observation, with the transitions that it scores."""

    transitions: TransitionArrays
    mean: Array
    """The mean of each observation component."""
    inverse_std: Array
    """1 / std of each observation component, or 0 for one that does not vary continuously."""
    components: IndexArray
    """The observation components that are scored."""
    weights: Array
    """Shape (feature_count + 1, component_count). The last row is the bias."""
    scale: Array
    """The INLIER_FRACTION quantile of each component's absolute residuals."""
    tail_scale: Array
    """The TAIL_QUANTILE quantile of the same residuals; used where an adjacent row is missing."""

    @property
    def min_jump_component_count(self) -> int:
        """How many components must jump together; a single one may be a wrapped angle or noise."""
        return min(len(self.components), max(2, len(self.components) // 3))

    def compute_residuals(self, rows: IndexArray | slice) -> Array:
        """Return absolute prediction errors, of shape (row_count, component_count)."""
        blocks = _build_features(self.transitions, rows, self.mean, self.inverse_std)
        errors = self.weights[-1] - self.transitions.next_observations[rows][:, self.components]
        start = 0
        for block in blocks:
            errors += block @ self.weights[start : start + block.shape[1]]
            start += block.shape[1]
        residuals: Array = np.abs(errors, out=errors)
        return residuals

    def compute_scores(self, rows: IndexArray | slice) -> Array:
        """Return each row's `min_jump_component_count`-th largest |residual| / `scale`."""
        return self._aggregate_components(self.compute_residuals(rows) / self.scale)

    def compute_local_scores(self, rows: IndexArray) -> Array:
        """Like `compute_scores`, but divide by max(scale, the two adjacent rows' residuals).

        Fast dynamics raise several consecutive rows' residuals, but a reset raises only one row's.
        A component counts only if its change exceeds MIN_CHANGE_RATIO times that of both adjacent
        rows. That excludes an impact, where a position's change lies between its neighbours'.
        """
        neighbour_residuals, neighbour_changes = [], []
        for direction in (-1, 1):
            neighbours = (rows + direction).clip(0, len(self.transitions.ends) - 1)
            is_valid = (neighbours != rows) & self.transitions.is_transition[neighbours]
            is_valid &= ~self.transitions.ends[np.minimum(rows, neighbours)]
            residuals = self.compute_residuals(neighbours)
            neighbour_residuals.append(np.where(is_valid[:, None], residuals, self.tail_scale))
            neighbour_changes.append(is_valid[:, None] * self._compute_changes(neighbours))
        local_scale = np.maximum(self.scale, np.maximum(*neighbour_residuals))
        is_abrupt = self._compute_changes(rows) > MIN_CHANGE_RATIO * np.maximum(*neighbour_changes)
        return self._aggregate_components(is_abrupt * self.compute_residuals(rows) / local_scale)

    def find_jumps(self) -> IndexArray:
        """Return the indices of the transitions whose observations indicate a reset."""
        restart_candidates, large_jumps = [], []
        ones = np.ones(len(self.components), np.float32)
        for start in range(0, len(self.transitions.ends), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            residuals = self.compute_residuals(chunk)
            # The product with `ones` counts the components above the threshold in each row.
            outlier_component_counts = (residuals > MIN_RESTART_SCORE * self.scale) @ ones
            rows = np.flatnonzero(
                (outlier_component_counts >= self.min_jump_component_count)
                & self.transitions.is_transition[chunk]
            )
            restart_candidates.append(start + rows)
            is_large = self._aggregate_components(residuals[rows] / self.scale) > MIN_JUMP_SCORE
            large_jumps.append(start + rows[is_large])
        rows = np.concatenate(large_jumps)
        isolated_jumps = rows[self.compute_local_scores(rows) > MIN_JUMP_SCORE]
        return np.union1d(isolated_jumps, self._select_restarts(np.concatenate(restart_candidates)))

    def _aggregate_components(self, ratios: Array) -> Array:
        scores: Array = np.sort(ratios, axis=1)[:, -self.min_jump_component_count]
        return scores

    def _compute_changes(self, rows: IndexArray) -> Array:
        changes = self.transitions.next_observations[rows] - self.transitions.observations[rows]
        magnitudes: Array = np.abs(changes[:, self.components])
        return magnitudes

    def _select_restarts(self, rows: IndexArray) -> IndexArray:
        """Return the `rows` that move from far from the initial observation to near it."""
        if np.count_nonzero(self.inverse_std) < MIN_RESTART_OBS_DIM:
            return rows[:0]
        start_rows = np.flatnonzero(np.append(True, self.transitions.ends[:-1]))
        initial_observation = np.median(
            self.transitions.observations[start_rows[:SAMPLE_SIZE]], axis=0
        )

        def compute_distances(observations: Array) -> Array:
            # Clipping stops a spike in a few components, such as contact forces, from dominating.
            distances = np.abs(observations - initial_observation) * self.inverse_std
            total: Array = distances.clip(max=2).sum(axis=1)
            return total

        min_distances = RESTART_DISTANCE_RATIO * compute_distances(
            self.transitions.next_observations[rows]
        )
        for offset in (0, -1):  # also test the previous row, to rule out a one-row sensor outlier
            observations = self.transitions.observations[(rows + offset).clip(0)]
            is_far = compute_distances(observations) > min_distances
            rows, min_distances = rows[is_far], min_distances[is_far]
        return rows


def fit_dynamics_model(
    transitions: TransitionArrays, excluded_rows: IndexArray | None = None
) -> DynamicsModel | None:
    """Fit by trimmed least squares. Return None for too few rows, or no continuous component."""
    is_fitted = transitions.is_transition.copy()
    if excluded_rows is not None:
        is_fitted[excluded_rows[excluded_rows < len(is_fitted)]] = False
    rows = np.flatnonzero(is_fitted)
    input_dim = transitions.observations.shape[1] + transitions.actions.shape[1]
    if len(rows) < max(MIN_ROW_COUNT, MIN_ROWS_PER_INPUT * input_dim):
        return None
    if len(rows) > SAMPLE_SIZE:
        rows = np.sort(np.random.default_rng(0).choice(rows, SAMPLE_SIZE, replace=False))
    observations = transitions.observations[rows].astype(np.float64)
    changes = transitions.next_observations[rows] - observations
    # Exclude set points, goals and switches: they hold their value, and then jump without a reset.
    change_fractions = (changes != 0).mean(axis=0)
    sorted_observations = np.sort(observations, axis=0)
    distinct_counts = 1 + np.count_nonzero(np.diff(sorted_observations, axis=0), axis=0)
    changes_often = change_fractions > change_fractions.max() / 2
    is_continuous = changes_often & (distinct_counts >= MIN_DISTINCT_VALUES)
    components = np.flatnonzero(is_continuous)
    if not len(components):
        return None
    mean = observations.mean(axis=0).astype("f4")
    std = observations.std(axis=0)
    inverse_std = (1 / np.where(is_continuous, std, np.inf)).astype("f4")
    inputs = np.hstack(_build_features(transitions, rows, mean, inverse_std), dtype=np.float64)
    targets = changes[:, components] / std[components]
    weights, residuals = _fit_trimmed_regression(inputs, targets)

    scale, tail_scale = np.quantile(residuals, [INLIER_FRACTION, TAIL_QUANTILE], axis=0)
    smoothest = np.argsort(tail_scale + scale)[: max(3, len(components) // 2)]
    components = components[smoothest]
    weights = weights[:, smoothest] * std[components]
    weights[components, np.arange(len(components))] += 1  # from the change to the next observation
    scale, tail_scale = (
        (np.maximum(values[smoothest], MIN_SCALE) * std[components]).astype("f4")
        for values in (scale, tail_scale)
    )
    return DynamicsModel(
        transitions, mean, inverse_std, components, weights.astype("f4"), scale, tail_scale
    )


def _build_features(
    transitions: TransitionArrays, rows: IndexArray | slice, mean: Array, inverse_std: Array
) -> list[Array]:
    """Return feature blocks: observations, actions and, for a small obs_dim, quadratic terms."""
    observations = transitions.observations[rows]
    blocks = [observations, transitions.actions[rows]]
    if observations.shape[1] <= MAX_QUADRATIC_OBS_DIM:
        standardized = ((observations - mean) * inverse_std).T
        left, right = np.triu_indices(observations.shape[1])
        blocks.append((standardized[left] * standardized[right]).T)
    return blocks


def _fit_trimmed_regression(
    inputs: NDArray[np.float64], targets: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the weights, with the bias as their last row, and the absolute residuals."""
    mean = inputs.mean(axis=0)
    std = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), np.inf)
    features = np.column_stack([(inputs - mean) / std, np.ones(len(inputs))])
    residuals = np.abs(targets)
    for _ in range(TRIMMING_ITERATIONS):
        row_errors = (residuals / (np.median(residuals, axis=0) + MIN_SCALE)).sum(axis=1)
        is_inlier = row_errors <= np.quantile(row_errors, INLIER_FRACTION)
        inliers = features[is_inlier]
        gram = inliers.T @ inliers + RIDGE_PENALTY * len(inliers) * np.eye(features.shape[1])
        solution = np.linalg.solve(gram, inliers.T @ targets[is_inlier])
        residuals = np.abs(targets - features @ solution)
    coefficients = solution[:-1] / std[:, None]
    return np.vstack([coefficients, solution[-1] - mean @ coefficients]), residuals
