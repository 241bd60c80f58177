"""Heat maps of a dynamics ensemble's Jacobian and the simulator's, side by side."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from offsweep.reporting.figures.style import PAGE_WIDTH, TEXT_LINE_HEIGHT, Palette, wrap_label

MAX_LABELLED_ROWS = 40


def plot_jacobians(
    predicted: NDArray[np.float64],
    true: NDArray[np.float64],
    observation_names: Sequence[str],
    action_names: Sequence[str],
    palette: Palette,
) -> Figure:
    """Plot two matrices of shape (obs_dim, action_dim), with one colour scale."""
    height = 1.3 + TEXT_LINE_HEIGHT * min(len(true), MAX_LABELLED_ROWS)
    figure = Figure((PAGE_WIDTH, height), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    limit = max(abs(predicted).max(), abs(true).max()) or 1
    for ax, title, matrix in zip(axes, ["Model", "Simulator"], [predicted, true], strict=True):
        image = ax.imshow(matrix, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
        ax.set_title(title)
        labels = map(wrap_label, action_names)
        ax.set_xticks(range(len(action_names)), labels, rotation=30, ha="right")
    if len(true) <= MAX_LABELLED_ROWS:
        axes[0].set_yticks(range(len(true)), map(wrap_label, observation_names))
    figure.colorbar(image, ax=axes, label="∂s′/∂a")
    return figure
