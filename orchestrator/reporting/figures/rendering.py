"""Choosing a report's figures, and rendering them with one shared palette."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from offsweep.reporting.figures import curves, scores
from offsweep.reporting.figures.sensitivity import (
    plot_expected_maximum,
    plot_heat_map,
    plot_iqm_against_setting,
)
from offsweep.reporting.figures.style import MAX_ALGORITHMS, MAX_PANELS, RC_PARAMS, Palette
from offsweep.reporting.inputs.run_roles import drop_selection_runs
from offsweep.reporting.inputs.run_tables import RunTables
from offsweep.reporting.inputs.training_logs import MAX_SEEDS
from offsweep.reporting.sensitivity import SensitivityTable
from offsweep.reporting.statistics.aggregates import Comparison
from offsweep.reporting.styled_text import DisplayNames
from offsweep.reporting.tables import get_aggregates_name, get_displayed_groups

MAX_DATASET_ROWS = 6  # per figure that has a row of panels for each dataset


class FigureSpec(NamedTuple):
    """A figure to render."""

    section: str
    """The name of the section that displays it."""
    name: str
    """The text from which its filename under `figures/` is derived."""
    caption: str
    plot: Callable[[Palette], Figure]


@dataclass(frozen=True)
class RenderedFigure:
    section: str
    name: str
    caption: str
    figure: Figure
    png: bytes
    pdf: bytes


def rank_algorithms(runs: pd.DataFrame) -> list[str]:
    """Return the labels from best to worst. Figures show the first MAX_ALGORITHMS."""
    means = drop_selection_runs(runs).groupby("algorithm")[["score", "return"]].mean()
    return list(means.sort_values(["score", "return"], ascending=False).index)


def render_report_figures(
    run_tables: RunTables,
    training_metrics: pd.DataFrame,
    display_names: DisplayNames,
    comparison: Comparison,
    pairs: pd.DataFrame,
    sensitivities: Sequence[SensitivityTable],
    section_figures: Sequence[FigureSpec],
) -> list[RenderedFigure]:
    """Plot the standard figures and `section_figures`, and render each as PNG and PDF."""
    runs = run_tables.runs
    # Colours are assigned in order, so algorithms that have only `tune`'s selection runs come last.
    algorithms = pd.concat([drop_selection_runs(runs), runs])["algorithm"].unique()
    palette = Palette(list(algorithms), display_names)
    figure_specs = list(_list_result_figures(run_tables, training_metrics, comparison, pairs))
    for sensitivity in sensitivities:
        figure_specs += _list_sensitivity_figures(sensitivity)
    figure_specs += section_figures

    rendered_figures = []
    with matplotlib.rc_context(RC_PARAMS):
        for section, name, caption, plot in figure_specs:
            figure = plot(palette)
            palette.enable_math(figure)
            png = render_figure(figure, "png")
            pdf = render_figure(figure, "pdf")
            rendered_figures.append(RenderedFigure(section, name, caption, figure, png, pdf))
    return rendered_figures


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as the bytes of a `png` or `pdf` file, without a timestamp."""
    metadata = {"CreationDate": None} if file_format == "pdf" else {}
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=240, metadata=metadata)
    return buffer.getvalue()


def _list_result_figures(
    run_tables: RunTables,
    training_metrics: pd.DataFrame,
    comparison: Comparison,
    pairs: pd.DataFrame,
) -> Iterator[FigureSpec]:
    ranking = rank_algorithms(run_tables.runs)
    top_algorithms = ranking[:MAX_ALGORITHMS]
    truncation_note = ""
    if len(ranking) > MAX_ALGORITHMS:
        truncation_note = f" Only the best {MAX_ALGORITHMS} algorithms are shown."

    def keep_top_algorithms(table: pd.DataFrame, column: str = "algorithm") -> pd.DataFrame:
        return table[table[column].isin(top_algorithms)]

    summary = keep_top_algorithms(comparison.summary)
    dataset_groups = get_displayed_groups(summary)[:MAX_PANELS]
    for group in dataset_groups:
        rows = summary[summary["group"] == group]
        caption = f"Aggregate scores on {group} datasets, with 95% confidence intervals."
        plot = partial(scores.plot_aggregates, rows)
        yield FigureSpec("scores", get_aggregates_name(group), caption + truncation_note, plot)
    if dataset_groups:
        profiles = keep_top_algorithms(comparison.profiles)
        rows = profiles[profiles["group"].isin(dataset_groups)]
        caption = "Performance profiles, with pointwise 95% confidence bands."
        yield FigureSpec(
            "scores",
            "profiles",
            caption + truncation_note,
            partial(scores.plot_performance_profiles, rows),
        )

    top_pairs = keep_top_algorithms(pairs, "versus")
    if len(top_pairs):
        caption = "Probability of improvement, with 95% confidence intervals."
        plot = partial(scores.plot_probability_of_improvement, top_pairs)
        yield FigureSpec("pairs", "improvement", caption + truncation_note, plot)

    learning_curves = keep_top_algorithms(run_tables.learning_curves)
    for spec in _list_curve_figures(learning_curves, training_metrics, run_tables.dataset_results):
        yield spec._replace(caption=spec.caption + truncation_note)


def _list_curve_figures(
    learning_curves: pd.DataFrame, metrics: pd.DataFrame, dataset_results: curves.DatasetResults
) -> Iterator[FigureSpec]:
    datasets = learning_curves["dataset"].unique()
    for start in range(0, len(datasets), MAX_PANELS):
        rows = learning_curves[
            learning_curves["dataset"].isin(datasets[start : start + MAX_PANELS])
        ]
        caption = "Learning curves of the last training stage: mean and min–max range over seeds."
        plot = partial(curves.plot_learning_curves, rows, dataset_results)
        yield FigureSpec("curves", "learning curves", caption, plot)

    for start in range(0, len(datasets), MAX_DATASET_ROWS):
        names = datasets[start : start + MAX_DATASET_ROWS]
        rows, points = (table[table["dataset"].isin(names)] for table in (learning_curves, metrics))
        if panels := curves.select_loss_panels(points):
            caption = (
                "Learning curves beside the losses and Q, each against the steps of the stage that "
                f"logs it. Those are the mean and min–max range over up to {MAX_SEEDS} seeds."
            )
            plot = partial(curves.plot_curves_with_losses, rows, panels, dataset_results)
            yield FigureSpec("curves", "losses", caption, plot)

    for dataset, points in metrics[~metrics["dataset"].isin(datasets)].groupby(
        "dataset", sort=False
    ):
        caption = f"Training metrics on {dataset}: mean and min–max range over seeds."
        plot = partial(curves.plot_training_metrics, points)
        yield FigureSpec("curves", f"training {dataset}", caption, plot)


def _list_sensitivity_figures(sensitivity: SensitivityTable) -> Iterator[FigureSpec]:
    name_suffix = f"{sensitivity.entry} {sensitivity.dataset}"
    numeric_settings = sensitivity.numeric_settings
    title, metric = sensitivity.title, f"IQM {sensitivity.measure}"
    for setting in numeric_settings:
        caption = f"{title}: {metric} against {setting}, with 95% confidence intervals."
        plot = partial(plot_iqm_against_setting, sensitivity, setting)
        yield FigureSpec("settings", f"against {setting} {name_suffix}", caption, plot)
    if len(numeric_settings) > 1:
        caption = f"{title}: {metric} as a function of {' and '.join(numeric_settings[:2])}."
        yield FigureSpec(
            "settings", f"heat map {name_suffix}", caption, partial(plot_heat_map, sensitivity)
        )
    caption = (
        f"{title}: expected maximum {metric} over k randomly sampled configurations. "
        "The maximum includes sampling noise, so it overestimates the result on new seeds."
    )
    plot = partial(plot_expected_maximum, sensitivity)
    yield FigureSpec("settings", f"expected best {name_suffix}", caption, plot)
