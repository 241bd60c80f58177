"""The figure of the critics' gradient norms against the gradient penalty weight β."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from offsweep.reporting.figures.rendering import FigureSpec
from offsweep.reporting.figures.sensitivity import set_axis_scale
from offsweep.reporting.figures.style import Palette, create_panels

Y_LIMIT_FACTOR = 1.08  # the y axis ends at this multiple of the largest plotted value
# Column of the `critics` DataFrame → its axis label.
Y_LABELS = {
    "action_slope": "Mean ‖∇ₐQ‖",
    "state_slope": "Mean ‖∇ₛQ‖",
    "lipschitz": "Lipschitz lower bound",
}


def list_figures(section_name: str, critics: pd.DataFrame) -> Iterator[FigureSpec]:
    """Yield the gradient figure, if `critics` has gradient measurements for several β values."""
    measured_critics = critics.dropna(subset=["beta", "action_slope"])
    if measured_critics["beta"].nunique() > 1:
        caption = (
            "The critics' gradient norms against the gradient penalty weight β. "
            "Each point is a critic, and each line is a dataset's median."
        )
        yield FigureSpec(
            section=section_name,
            name="slopes",
            caption=caption,
            plot=partial(plot_gradient_norms, measured_critics),
        )


def plot_gradient_norms(critics: pd.DataFrame, _algorithm_palette: Palette) -> Figure:
    """Plot each column of `Y_LABELS` against β in its own panel, with one colour per dataset."""
    figure, axes = create_panels(len(Y_LABELS))
    datasets = list(critics["dataset"].unique())
    palette = Palette(datasets)
    for ax, (column, y_label) in zip(axes, Y_LABELS.items(), strict=True):
        for dataset, rows in critics.groupby("dataset", sort=False):
            ax.plot(rows.groupby("beta")[column].median(), **palette.get_line_kwargs(dataset))
            ax.scatter(rows["beta"], rows[column], s=6, color=palette.colours[dataset])
        set_axis_scale(ax, "x", critics["beta"])
        ax.set(xlabel="β", ylabel=y_label)
        y_max = Y_LIMIT_FACTOR * critics[column].max()
        ax.set_ylim(0, y_max or 1)
        ax.grid(alpha=0.2)
    palette.add_legend(figure, datasets)
    return figure
