"""Figures of policies' actions against the logged ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from offsweep.policy import Array
from offsweep.reporting.figures.style import (
    MAX_ALGORITHMS,
    MAX_PANELS,
    PAGE_WIDTH,
    Palette,
    create_panels,
    wrap_label,
)
from offsweep.storage.manifest import Run

MAX_PLOTTED_COMPONENTS = 8
MAX_SCATTER_ALGORITHMS = 12


@dataclass(frozen=True)
class ActionSample:
    """Actions of shape (row_count, action_dim): one episode's rows, and then random rows."""

    action_names: Sequence[str]
    runs: Sequence[Run]
    logged_actions: Array
    policy_actions: Sequence[Array]
    """One array for each of `runs`."""
    episode_length: int

    @property
    def random_rows(self) -> slice:
        return slice(self.episode_length, None)

    def group_by_algorithm(self) -> dict[str, list[Array]]:
        groups: dict[str, list[Array]] = {}
        for run, actions in zip(self.runs, self.policy_actions, strict=True):
            groups.setdefault(run.algorithm, []).append(actions)
        return groups


def plot_episode_actions(sample: ActionSample, palette: Palette) -> Figure:
    """Plot a panel per action component, against the step."""
    names = sample.action_names[:MAX_PLOTTED_COMPONENTS]
    groups = dict(list(sample.group_by_algorithm().items())[:MAX_ALGORITHMS])
    figure = Figure((PAGE_WIDTH, 0.4 + 1.4 * len(names)), layout="constrained")
    axes = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    rows = slice(sample.episode_length)
    logged_style = {"color": "black", "linewidth": 2.5, "alpha": 0.3}
    for index, (ax, name) in enumerate(zip(axes, names, strict=True)):
        ax.plot(sample.logged_actions[rows, index], **logged_style)
        for algorithm, (actions, *_) in groups.items():
            ax.plot(actions[rows, index], **palette.get_line_kwargs(algorithm), linewidth=0.9)
        ax.set_ylabel(wrap_label(name, width=22))
        ax.grid(alpha=0.2)
    axes[-1].set_xlabel("Step")
    logged_line = Line2D([], [])
    logged_line.set(**logged_style)
    palette.add_legend(figure, list(groups), {"logged": logged_line})
    return figure


def plot_action_scatter(sample: ActionSample, palette: Palette) -> Figure:
    """Plot a panel per algorithm and action component, as many components as fit."""
    groups = dict(list(sample.group_by_algorithm().items())[:MAX_SCATTER_ALGORITHMS])
    component_count = min(len(sample.action_names), MAX_PANELS // len(groups))
    panels = list(product(range(component_count), groups))
    figure, axes = create_panels(len(panels), height=2.1)
    for ax, (index, algorithm) in zip(axes, panels, strict=True):
        actions = np.concatenate([array[sample.random_rows, index] for array in groups[algorithm]])
        logged = np.resize(sample.logged_actions[sample.random_rows, index], len(actions))
        colour = palette.colours[algorithm]
        ax.plot(logged, actions, ".", color=colour, markersize=1.5, alpha=0.4, rasterized=True)
        ax.axline((logged.mean(), logged.mean()), slope=1, color="grey", linewidth=0.6)
        name = wrap_label(sample.action_names[index], width=22)
        ax.set(xlabel=f"Logged {name}", ylabel=f"Policy's {name}")
        ax.set_title(palette.format_label(algorithm, width=30))
    return figure
