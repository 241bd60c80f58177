"""Hyperparameter sensitivity figures: the interquartile mean (IQM) against settings such as β."""

from itertools import cycle
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from offsweep.reporting.figures.style import Palette, add_legend, create_panels
from offsweep.reporting.sensitivity import SensitivityTable
from offsweep.reporting.statistics import bootstrap
from offsweep.spec.grid import format_setting

SETTING_SYMBOLS = {"alpha": "α", "beta": "β", "gamma": "γ", "tau": "τ"}
LINE_MARKERS = ("o", "s", "^", "D", "v", "<")
MAX_CONNECTED_LINES = len(LINE_MARKERS)
MAX_CELLS_PER_AXIS = 14


def plot_iqm_against_setting(
    sensitivity: SensitivityTable, setting: str, palette: Palette
) -> Figure:
    """Plot the IQM against `setting`, with one line per combination of the other settings.

    With more than `MAX_CONNECTED_LINES` combinations, the points are not connected.
    """
    figure, [ax] = create_panels(1, height=2.1)
    data = sensitivity.data.sort_values(setting, kind="stable")
    other_settings = [name for name in sensitivity.varying_settings if name != setting]

    def format_line_label(row: pd.Series) -> str:
        return ", ".join(
            f"{_get_symbol(name)} = {format_setting(row[name])}" for name in other_settings
        )

    line_labels = data.apply(format_line_label, axis=1)
    is_connected = line_labels.nunique() <= MAX_CONNECTED_LINES
    lines = data.groupby(line_labels, sort=False) if is_connected else [("", data)]
    linewidth = 0.7 if is_connected else 0
    handles = {}
    for (label, rows), marker in zip(lines, cycle(LINE_MARKERS), strict=False):
        colours = [palette.colours[algorithm] for algorithm in rows["algorithm"]]
        ax.plot(rows[setting], rows["iqm"], color="grey", linewidth=linewidth, zorder=1)
        ax.vlines(rows[setting], rows["ci_low"], rows["ci_high"], colors=colours, alpha=0.6)
        ax.scatter(rows[setting], rows["iqm"], s=16, c=colours, marker=marker, zorder=3)
        handles[label] = Line2D([], [], color="grey", marker=marker, markersize=4, linewidth=0.7)
    set_axis_scale(ax, "x", data[setting])
    ax.set(xlabel=_get_symbol(setting), ylabel=f"IQM {sensitivity.measure}")
    ax.grid(alpha=0.2)
    if len(handles) > 1:
        add_legend(figure, handles)
    return figure


def plot_heat_map(sensitivity: SensitivityTable, palette: Palette) -> Figure:
    """Plot the IQM over the first two numeric settings, maximised over the other settings.

    With more than `MAX_CELLS_PER_AXIS` values of a setting, the figure is a scatter plot.
    """
    y_setting, x_setting = sensitivity.numeric_settings[:2]
    data = sensitivity.data
    iqm_grid = data.pivot_table(values="iqm", index=y_setting, columns=x_setting, aggfunc="max")
    colourbar_label = f"IQM {sensitivity.measure}"
    if max(iqm_grid.shape) <= MAX_CELLS_PER_AXIS:
        figure, [ax] = create_panels(1, height=min(3, 1.1 + 0.3 * len(iqm_grid)))
        mesh = _plot_annotated_grid(ax, iqm_grid)
        figure.colorbar(mesh, label=colourbar_label)
    else:
        figure, [ax] = create_panels(1, height=2.5)
        points = ax.scatter(data[x_setting], data[y_setting], s=24, c=data["iqm"])
        figure.colorbar(points, label=colourbar_label)
        set_axis_scale(ax, "x", data[x_setting])
        set_axis_scale(ax, "y", data[y_setting])
    ax.set(xlabel=_get_symbol(x_setting), ylabel=_get_symbol(y_setting))
    return figure


def plot_expected_maximum(sensitivity: SensitivityTable, palette: Palette) -> Figure:
    """Plot the expected maximum IQM against the number of randomly sampled configurations."""
    figure, [ax] = create_panels(1)
    expected_maxima = bootstrap.compute_expected_maximum(sensitivity.data["iqm"].to_numpy())
    sample_sizes = np.arange(len(expected_maxima)) + 1
    ax.plot(sample_sizes, expected_maxima, color="black", marker="o", markersize=2.5)
    ax.set(xlabel="Configurations sampled, k", ylabel=f"Expected maximum IQM {sensitivity.measure}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(alpha=0.2)
    return figure


def set_axis_scale(ax: Axes, axis_name: Literal["x", "y"], values: pd.Series) -> None:
    """Make the axis logarithmic if no value is negative and the positive ones span 10× or more.

    If `values` include 0, the scale is symlog, which is linear near 0.
    """
    positive_values = values[values > 0]
    if (values < 0).any() or positive_values.empty:
        return
    if positive_values.max() < 10 * positive_values.min():
        return
    set_scale = getattr(ax, f"set_{axis_name}scale")
    set_limits = getattr(ax, f"set_{axis_name}lim")
    if len(positive_values) == len(values):
        set_scale("log")
    else:
        linear_threshold = 10 ** np.floor(np.log10(positive_values.min()))
        set_scale("symlog", linthresh=linear_threshold, linscale=0.7)
        set_limits(-linear_threshold / 4, positive_values.max() * 1.8)
    axis = getattr(ax, f"{axis_name}axis")
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())
    if values.nunique() <= 4:  # the default ticks, at powers of ten, could miss every value
        axis.set_ticks(values.unique())


def _plot_annotated_grid(ax: Axes, grid: pd.DataFrame) -> QuadMesh:
    row_count, column_count = grid.shape
    mesh = ax.pcolormesh(grid, cmap="viridis", edgecolors="white", linewidth=0.5)
    x_labels = [f"{value:g}" for value in grid.columns]
    y_labels = [f"{value:g}" for value in grid.index]
    ax.set_xticks(np.arange(column_count) + 0.5, x_labels, rotation=90 if column_count > 6 else 0)
    ax.set_yticks(np.arange(row_count) + 0.5, y_labels)
    font_size = min(7, 64 / column_count)  # points; shrinks to fit narrow cells
    for (row, column), value in np.ndenumerate(grid):
        if np.isfinite(value):
            is_light_cell = np.greater(mesh.norm(value), 0.6)
            colour = "black" if is_light_cell else "white"
            x, y = column + 0.5, row + 0.5
            ax.text(x, y, f"{value:.0f}", ha="center", va="center", color=colour, size=font_size)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    return mesh


def _get_symbol(setting: str) -> str:
    return SETTING_SYMBOLS.get(setting, setting)
