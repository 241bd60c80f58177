"""The contextual bandits' domain: a state in [0, 1] and an action in [−1, 1]."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray
from scipy.spatial import KDTree

Points = NDArray[np.floating[Any]]
"""Shape (point_count, 2): each row is a state and an action."""

EXTENT = 0.0, 1.0, -1.0, 1.0  # minimum and maximum state, then minimum and maximum action


def make_grid(size: int) -> Points:
    """Return a `size` × `size` grid, ordered to reshape into an image with states on the x axis."""
    states, actions = np.meshgrid(np.linspace(0, 1, size), np.linspace(-1, 1, size))
    return np.column_stack([states.ravel(), actions.ravel()])


def apply_sine_policy(
    states: NDArray[np.floating[Any]], amplitude: float, period: float = 1
) -> Points:
    """Pair each state s with the action amplitude · sin(2πs / period)."""
    return np.column_stack([states, amplitude * np.sin(2 * np.pi * states / period)])


def compute_nearest_distances(points: Points, samples: Points) -> NDArray[np.float64]:
    """Return each point's distance to its nearest sample.

    If `points` is a fine grid over the domain, the maximum is the samples' covering radius η.
    """
    distances: NDArray[np.float64] = KDTree(samples).query(points)[0]
    return distances


def format_axes(ax: Axes) -> None:
    ax.set(xlim=EXTENT[:2], ylim=EXTENT[2:], xticks=[0, 0.5, 1], yticks=[-1, 0, 1])
    ax.set(xlabel="State", ylabel="Action")
    ax.label_outer()
