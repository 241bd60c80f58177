"""Learning curves and training metrics, as the mean and min–max range over seeds."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from offsweep.reporting.figures.style import (
    PAGE_WIDTH,
    Palette,
    create_panels,
    get_band_alpha,
    plot_band,
    wrap_label,
)

DatasetResults = Mapping[str, Mapping[str, float]]
"""Dataset → its own `return` and `score`."""

BEHAVIOUR_LINE_STYLE: dict[str, Any] = {"color": "0.3", "linestyle": (0, (2, 2)), "linewidth": 0.9}
POLICY_LOSS_METRICS = ("actor_loss", "policy_loss", "clone_loss")
CRITIC_METRICS_BY_TITLE = {"Critic loss": ("td_loss", "critic_loss"), "Q": ("q",)}


def plot_learning_curves(
    curves: pd.DataFrame, dataset_results: DatasetResults, palette: Palette
) -> Figure:
    """Plot a panel per dataset: its score against the step, or its return if it has no score."""
    groups = list(curves.groupby("dataset", sort=False))
    figure, axes = create_panels(len(groups))
    for ax, (dataset, rows) in zip(axes, groups, strict=True):
        measure_title = _plot_learning_curve(ax, rows, dataset_results.get(dataset, {}), palette)
        ax.set(title=wrap_label(dataset, width=30), xlabel="Gradient steps", ylabel=measure_title)
    _add_legend(figure, curves, dataset_results, palette)
    return figure


def plot_curves_with_losses(
    curves: pd.DataFrame,
    panels: Mapping[str, pd.DataFrame],
    dataset_results: DatasetResults,
    palette: Palette,
) -> Figure:
    """Plot a row per dataset: the learning curve, and beside it those of `select_loss_panels`."""
    groups = list(curves.groupby("dataset", sort=False))
    figure = Figure((PAGE_WIDTH, 0.35 + 1.35 * len(groups)), layout="constrained")
    grid = figure.subplots(len(groups), 1 + len(panels), squeeze=False)
    for (curve_ax, *metric_axes), (dataset, rows) in zip(grid, groups, strict=True):
        title = _plot_learning_curve(curve_ax, rows, dataset_results.get(dataset, {}), palette)
        curve_ax.set_ylabel(title)
        curve_ax.set_title(wrap_label(dataset, width=100), loc="left")  # spans the row
        for ax, (title, points) in zip(metric_axes, panels.items(), strict=True):
            _plot_mean_and_range(ax, points[points["dataset"] == dataset], "value", palette)
            ax.set_ylabel(title)
    for ax in grid[-1]:
        ax.set_xlabel("Gradient steps")
    _add_legend(figure, curves, dataset_results, palette)
    return figure


def select_loss_panels(metrics: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the points of each panel that has any, by title. An algorithm has one line in each."""
    final_stages = metrics[metrics["is_final_stage"].astype(bool)]
    panels = {"Policy loss": final_stages[final_stages["metric"].isin(POLICY_LOSS_METRICS)]}
    for title, names in CRITIC_METRICS_BY_TITLE.items():
        panels[title] = metrics[metrics["metric"].isin(names)]
    for title, points in panels.items():
        last_series = points.groupby("algorithm")[["stage", "metric"]].transform("last")
        panels[title] = points[(points[["stage", "metric"]] == last_series).all(axis=1)]
    return {title: points for title, points in panels.items() if len(points)}


def plot_training_metrics(metrics: pd.DataFrame, palette: Palette) -> Figure:
    """Plot a panel per stage and metric. A shared stage appears under its first algorithm."""
    metrics = metrics[
        metrics["algorithm"] == metrics.groupby("key")["algorithm"].transform("first")
    ]
    groups = list(metrics.groupby(["stage", "metric"], sort=False))
    figure, axes = create_panels(len(groups), height=1.6)
    for ax, ((stage, metric), rows) in zip(axes, groups, strict=True):
        _plot_mean_and_range(ax, rows, "value", palette)
        ax.set(title=wrap_label(f"{stage}: {metric}", width=34), xlabel="Gradient steps")
    palette.add_legend(figure, list(metrics["algorithm"].unique()))
    return figure


def _plot_learning_curve(
    ax: Axes, rows: pd.DataFrame, dataset_result: Mapping[str, float], palette: Palette
) -> str:
    """Plot one dataset's curves, with its own result as a line. Return the measure's title."""
    measure = "score" if rows["score"].notna().any() else "return"
    _plot_mean_and_range(ax, rows, measure, palette)
    if measure in dataset_result:
        ax.axhline(dataset_result[measure], **BEHAVIOUR_LINE_STYLE)
    return "Normalised score" if measure == "score" else "Return"


def _add_legend(
    figure: Figure, curves: pd.DataFrame, dataset_results: DatasetResults, palette: Palette
) -> None:
    handles: dict[str, Artist] = {}
    if curves["dataset"].isin(dataset_results).any():
        handles["behaviour policy"] = Line2D([], [], **BEHAVIOUR_LINE_STYLE)
    palette.add_legend(figure, list(curves["algorithm"].unique()), handles)


def _plot_mean_and_range(ax: Axes, rows: pd.DataFrame, y_column: str, palette: Palette) -> None:
    summaries = rows.groupby(["algorithm", "step"])[y_column].agg(["mean", "min", "max"])
    algorithms = rows["algorithm"].unique()
    for algorithm in algorithms:
        summary = summaries.loc[algorithm]
        plot_band(
            ax,
            summary.index,
            summary["mean"],
            summary["min"],
            summary["max"],
            band_alpha=get_band_alpha(len(algorithms)),
            marker="o" if len(summary) == 1 else "",
            **palette.get_line_kwargs(algorithm),
        )
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))  # 500k, 1M
    ax.grid(alpha=0.2)
