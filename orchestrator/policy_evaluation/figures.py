"""Scatter plots of off-policy estimates against true values."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from offsweep.reporting.figures.rendering import FigureSpec
from offsweep.reporting.figures.style import (
    MAX_PANELS,
    Palette,
    add_legend,
    create_panels,
    wrap_label,
)

MARKER_BY_LINE_STYLE = {"solid": "o", "dashed": "s", "dotted": "^", "dashdot": "D"}


FIGURE_LAYOUTS = [  # estimator, figure name, estimator's title, the quantity that it estimates
    ("fqe", "estimates", "FQE", "discounted return"),
    ("model_rollout", "model rollouts", "Model rollout", "return"),
]


def list_figures(section_name: str, estimates: pd.DataFrame) -> Iterator[FigureSpec]:
    """Yield the figure of each estimator in FIGURE_LAYOUTS that has a row with a true value."""
    for estimator, name, title, quantity in FIGURE_LAYOUTS:
        rows = estimates[estimates["estimator"] == estimator].dropna(subset=["raw", "truth"])
        rows = rows[rows["dataset"].isin(rows["dataset"].unique()[:MAX_PANELS])]
        if len(rows):
            caption = (
                f"{title} estimates against true values from the simulator. Hollow markers are "
                "estimates that were rejected as unreliable. Outliers are clipped to the edge of "
                "the plot."
            )
            plot = partial(plot_estimates, rows, f"True {quantity}", f"{title} estimate")
            yield FigureSpec(section_name, name, caption, plot)


def plot_estimates(estimates: pd.DataFrame, x_label: str, y_label: str, palette: Palette) -> Figure:
    """Plot each estimate (`raw`) against the true value (`truth`), with one panel per dataset."""
    dataset_groups = estimates.groupby("dataset", sort=False)
    figure, axes = create_panels(dataset_groups.ngroups, height=2.4)
    legend_handles = {}
    for ax, (dataset, dataset_rows) in zip(axes, dataset_groups, strict=True):
        # `logged_value` is the behaviour policy's true value.
        true_values = pd.concat([dataset_rows["truth"], dataset_rows["logged_value"]])
        lowest, highest = true_values.min(), true_values.max()
        margin = max(highest - lowest, true_values.abs().max() / 2)
        clipped_estimates = dataset_rows["raw"].clip(lowest - margin, highest + margin)
        clipped_rows = dataset_rows.assign(raw=clipped_estimates)
        for algorithm, rows in clipped_rows.groupby("algorithm", sort=False):
            colour = palette.colours[algorithm]
            marker = MARKER_BY_LINE_STYLE[palette.linestyles[algorithm]]
            rejection_reasons = rows["doubt"]
            fill_colours = ["none" if reason else colour for reason in rejection_reasons]
            ax.scatter(
                rows["truth"], rows["raw"], s=14, c=fill_colours, marker=marker, edgecolors=[colour]
            )
            legend_handles[algorithm] = Line2D(
                [], [], color=colour, marker=marker, linestyle="", markersize=4
            )
        centre = true_values.mean()  # a point on the diagonal, where estimate = true value
        ax.axline((centre, centre), slope=1, color="grey", linewidth=0.6, zorder=0)
        ax.set(title=wrap_label(dataset), xlabel=x_label, ylabel=y_label)
        ax.grid(alpha=0.2)
    add_legend(figure, legend_handles)
    return figure
