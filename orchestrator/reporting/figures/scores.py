"""Figures of aggregate metrics, performance profiles and probabilities of improvement."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rliable import plot_utils

from offsweep.reporting.figures.style import (
    COLUMN_WIDTH,
    PAGE_WIDTH,
    TEXT_LINE_HEIGHT,
    Palette,
    create_panels,
    get_band_alpha,
    wrap_label,
)
from offsweep.reporting.statistics.bootstrap import FloatArray
from offsweep.reporting.tables import METRIC_TITLES


def plot_aggregates(summary: pd.DataFrame, palette: Palette) -> Figure:
    """Plot a panel per metric from `summary`, which has the rows of one group of datasets."""
    point_estimates, intervals = _to_rliable_format(summary)
    algorithms = list(point_estimates)[::-1]  # rliable plots from the bottom up
    figure: Figure
    figure, axes = plot_utils.plot_interval_estimates(
        point_estimates,
        intervals,
        metric_names=[METRIC_TITLES[metric] for metric in summary["metric"].unique()],
        algorithms=algorithms,
        colors=palette.colours,
        xlabel="",
    )
    plt.close(figure)  # so that pyplot neither retains nor displays it
    labels = list(map(palette.format_label, algorithms))
    figure.set_size_inches(PAGE_WIDTH, 0.6 + _compute_axes_height(labels))
    figure.set_layout_engine("constrained")
    figure.supxlabel(f"Normalised score on {summary['group'].iloc[0]} datasets", size="medium")
    axes[0].set_yticklabels(labels)
    for ax in axes:
        ax.use_sticky_edges = False
        ax.margins(x=0.08)
        ax.set_ylim(-0.5, len(algorithms) - 0.5)
        ax.title.set_fontsize("large")
        _restyle_rliable_axes(ax)
    return figure


def plot_performance_profiles(profile_rows: pd.DataFrame, palette: Palette) -> Figure:
    """Plot performance profiles, with a panel per group of datasets."""
    groups = list(profile_rows.groupby("group", sort=False))
    figure, axes = create_panels(len(groups), height=2.1)
    for ax, (group, rows) in zip(axes, groups, strict=True):
        point_estimates, intervals = _to_rliable_format(rows)
        plot_utils.plot_performance_profiles(
            point_estimates,
            rows["threshold"].unique(),
            intervals,
            colors=palette.colours,
            linestyles=palette.linestyles,
            alpha=get_band_alpha(len(point_estimates)),
            ax=ax,
            xlabel="Normalised score τ",
            ylabel="Fraction of runs with score > τ",
            labelsize="medium",
        )
        plt.setp(ax.lines, linewidth=1.2)
        ax.set_title(wrap_label(f"{group} datasets", width=30) if len(groups) > 1 else "")
        _restyle_rliable_axes(ax)
    palette.add_legend(figure, list(profile_rows["algorithm"].unique()))
    return figure


def plot_probability_of_improvement(pairs: pd.DataFrame, palette: Palette) -> Figure:
    """Plot P(best algorithm > Y) for each other algorithm Y, in the colour of Y.

    The best algorithm is the one in the first row of `pairs`, which is ordered by IQM.
    """
    best_algorithm = pairs["algorithm"].iloc[0]
    rows = pairs[pairs["algorithm"] == best_algorithm].iloc[::-1]
    labels = list(map(palette.format_label, rows["versus"]))
    has_short_labels = max(map(len, [*labels, best_algorithm])) <= 20
    width = COLUMN_WIDTH if has_short_labels else PAGE_WIDTH
    figure = Figure((width, 0.65 + _compute_axes_height(labels)), layout="constrained")
    ax = figure.add_subplot()
    y = np.arange(len(rows))
    colours = [palette.colours[name] for name in rows["versus"]]
    ax.axvline(0.5, color="grey", linewidth=0.6, linestyle="dashed")
    if rows["ci_low"].notna().any():
        interval_widths = rows["ci_high"] - rows["ci_low"]
        ax.barh(y, interval_widths, height=0.6, left=rows["ci_low"], color=colours, alpha=0.75)
    ax.vlines(rows["probability_of_improvement"], y - 0.3, y + 0.3, color="black", alpha=0.6)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.5, len(rows) - 0.5), yticks=y, yticklabels=labels)
    best_name = palette.get_name(best_algorithm)
    ax.set_xlabel(wrap_label(f"Probability that a run of {best_name} scores higher", width=70))
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)
    return figure


def _compute_axes_height(labels: list[str]) -> float:
    """Return the height in inches of one row per label, where each row fits the tallest label."""
    max_line_count = max(label.count("\n") for label in labels) + 1
    lines_per_row = max_line_count + 0.3  # with padding
    return TEXT_LINE_HEIGHT * lines_per_row * len(labels)


def _to_rliable_format(table: pd.DataFrame) -> tuple[dict[str, FloatArray], dict[str, FloatArray]]:
    """Return point estimates of shape (n,) and intervals of shape (2, n), by algorithm.

    A missing interval becomes one of zero width.
    """
    table = table.fillna({"ci_low": table["estimate"], "ci_high": table["estimate"]})
    groups = list(table.groupby("algorithm", sort=False))
    point_estimates = {name: rows["estimate"].to_numpy() for name, rows in groups}
    intervals = {name: rows[["ci_low", "ci_high"]].to_numpy().T for name, rows in groups}
    return point_estimates, intervals


def _restyle_rliable_axes(ax: Axes) -> None:
    """Shrink the tick labels and spines, which rliable sizes for a figure three times as large."""
    ax.tick_params(labelsize="medium")
    for spine in ax.spines["left"], ax.spines["bottom"]:
        spine.set_linewidth(0.8)
        spine.set_position(("outward", 2))
