"""Bandlimited functions of a state and an action."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray

from offsweep.studies.bandit_domain import Points


@dataclass(frozen=True)
class FourierSeries:
    """Finite Fourier series with shared frequencies, one series per seed.

    The period is 1 in the state and 2 in the action, which are the widths of the domain. A series'
    maximum on the domain is therefore its global maximum, which Bernstein's inequality uses to
    bound the gradient.
    """

    frequencies: NDArray[np.float64]
    """Shape (k, 2): k pairs of a state and an action frequency, in cycles per unit."""
    weights: NDArray[np.float64]
    """Shape (seed_count, 2k): the cosine coefficients, then the sine coefficients."""

    @classmethod
    def sample_random(cls, bandwidth: int, seed_count: int, rms: float, base_seed: int) -> Self:
        """Sample series with all frequencies up to `bandwidth` and root mean square about `rms`."""
        # Frequencies are multiples of 1 / period: of 1 for the state, and of 1/2 for the action.
        state_frequencies = range(bandwidth + 1)
        action_frequencies = np.arange(-2 * bandwidth, 2 * bandwidth + 1) / 2
        pairs = product(state_frequencies, action_frequencies)
        # A frequency and its negation give the same sinusoids, so only one of them is kept.
        frequencies = np.array([pair for pair in pairs if pair[0] > 0 or pair[1] >= 0])
        rngs = [np.random.default_rng([base_seed, seed]) for seed in range(seed_count)]
        weights = np.array([rng.standard_normal(2 * len(frequencies)) for rng in rngs])
        return cls(frequencies, weights * rms / np.sqrt(len(frequencies)))

    def compute_values(self, points: Points) -> NDArray[np.float64]:
        """Return the values, with shape (seed_count, point_count)."""
        return self.weights @ self._compute_features(points).T

    def compute_gradients(self, points: Points) -> NDArray[np.float64]:
        """Return the gradients, with shape (seed_count, point_count, 2)."""
        features = self._compute_features(points)
        cosine_weights, sine_weights = np.split(self.weights, 2, axis=1)
        derivative_weights = np.hstack([sine_weights, -cosine_weights])
        angular_frequencies = 2 * np.pi * np.tile(self.frequencies, (2, 1)).T
        partials = [(derivative_weights * omega) @ features.T for omega in angular_frequencies]
        return np.stack(partials, axis=-1)

    def fit_least_squares(self, points: Points, values: NDArray[np.float64]) -> Self:
        """Return the limit of gradient descent on the squared error, from the current weights.

        Directions with a relative singular value below 1e-4 are not updated, since gradient descent
        would not learn them in practice.
        """
        residuals = values - self.compute_values(points)
        weight_change = np.linalg.lstsq(self._compute_features(points), residuals.T, rcond=1e-4)[0]
        return replace(self, weights=self.weights + weight_change.T)

    def _compute_features(self, points: Points) -> NDArray[np.float64]:
        phases = 2 * np.pi * points @ self.frequencies.T
        return np.hstack([np.cos(phases), np.sin(phases)])
