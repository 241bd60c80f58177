"""The report's tables, each with its numeric data and its formatted text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from offsweep.reporting.analysis_results import create_number_formatter
from offsweep.reporting.inputs.references import SOURCE_TITLES, Normalisation
from offsweep.reporting.sensitivity import SensitivityTable
from offsweep.reporting.statistics.aggregates import OVERALL_GROUP
from offsweep.reporting.summary_text import format_p_value
from offsweep.reporting.table_formats import PLAIN_LAYOUT, TableLayout
from offsweep.spec.grid import format_setting

METRIC_TITLES = {
    "mean": "Mean",
    "iqm": "IQM",
    "median": "Median",
    "optimality_gap": "Optimality gap",
}
BELOW_BC_SYMBOL = "†"

Row = Mapping[str, Any]
"""One row of a DataFrame, by column name."""


@dataclass(frozen=True)
class ReportTable:
    """A table of a report."""

    section: str
    """The name of the section that displays it."""
    name: str
    """The text from which its filename under `tables/` is derived."""
    title: str
    data: pd.DataFrame
    """The unrounded values, written as CSV."""
    text: pd.DataFrame
    """The formatted strings, for HTML, Markdown, LaTeX and the terminal."""
    layout: TableLayout = PLAIN_LAYOUT

    @classmethod
    def from_cells(
        cls, section: str, name: str, title: str, data: pd.DataFrame, cells: Mapping[str, pd.Series]
    ) -> Self:
        """Build a table that displays `cells` (heading → column), without its empty columns."""
        text = pd.DataFrame(cells).reset_index(drop=True)
        return cls(section, name, title, data, text.loc[:, (text != "").any()])


def get_displayed_groups(summary: pd.DataFrame) -> list[str]:
    """Return the dataset groups to display, omitting a sole group, which would duplicate `all`."""
    groups = list(summary["group"].unique())
    return [OVERALL_GROUP] if len(groups) == 2 and OVERALL_GROUP in groups else groups


def get_aggregates_name(group: str) -> str:
    """Return the name that a group's table and figure of aggregate metrics share."""
    return "aggregates" if group == OVERALL_GROUP else f"aggregates {group}"


def tabulate_aggregates(summary: pd.DataFrame) -> Iterator[ReportTable]:
    """Yield a table of algorithms × aggregate metrics for each displayed group."""
    for group in get_displayed_groups(summary):
        data = summary[summary["group"] == group]
        cells_by_algorithm: dict[str, dict[str, str]] = {}
        for row in data.to_dict("records"):
            cells = cells_by_algorithm.setdefault(row["algorithm"], {"Algorithm": row["algorithm"]})
            cells[METRIC_TITLES[row["metric"]]] = _format_with_interval(row, "estimate")
        text = pd.DataFrame(list(cells_by_algorithm.values()))
        yield ReportTable(
            "scores", get_aggregates_name(group), f"Scores on {group} datasets", data, text
        )


def tabulate_pairs(pairs: pd.DataFrame) -> Iterator[ReportTable]:
    """Yield the table of pairwise comparisons, if there are any."""
    text_rows = [
        {
            "Algorithm": row["algorithm"],
            "Versus": row["versus"],
            "Verdict": row["verdict"],
            "IQM difference": f"{row['iqm_difference']:+.1f}",
            "Holm-adjusted p": format_p_value(row["p_holm"]),
            "Probability of improvement": _format_with_interval(
                row, "probability_of_improvement", decimals=2
            ),
        }
        for row in pairs.to_dict("records")
    ]
    if text_rows:
        yield ReportTable("pairs", "pairs", "Pairwise comparisons", pairs, pd.DataFrame(text_rows))


def tabulate_sensitivity(sensitivity: SensitivityTable) -> ReportTable:
    """Return a table with each configuration's varying settings and interquartile mean (IQM)."""
    text_rows = []
    for row in sensitivity.data.to_dict("records"):
        setting_cells = {name: format_setting(row[name]) for name in sensitivity.varying_settings}
        label_cells = setting_cells or {"Algorithm": row["algorithm"]}
        text_rows.append(
            label_cells | {f"IQM {sensitivity.measure}": _format_with_interval(row, "iqm")}
        )
    name = f"settings {sensitivity.entry} {sensitivity.dataset}"
    return ReportTable(
        "settings", name, sensitivity.title, sensitivity.data, pd.DataFrame(text_rows)
    )


def tabulate_datasets(dataset_summary: pd.DataFrame) -> Iterator[ReportTable]:
    """Yield a table for each dataset in `dataset_summary`, without its empty columns."""
    for dataset, data in dataset_summary.groupby("dataset", sort=False):
        text = pd.DataFrame(
            {
                "Algorithm": row["algorithm"],
                "Completed runs": f"{row['done']} of {row['runs']}",
                "Return": _format_mean_and_std(row, "return"),
                "Score": _format_mean_and_std(row, "score"),
                "Success, %": _format_mean_and_std(row, "success_rate", scale=100),
                "Below BC policy": _format_below_bc_count(row),
            }
            for row in data.to_dict("records")
        )
        has_content = (text != "").any()
        yield ReportTable("datasets", f"dataset {dataset}", dataset, data, text.loc[:, has_content])


def tabulate_references(normalisations: Sequence[Normalisation]) -> Iterator[ReportTable]:
    """Yield a table of the returns with the scores 0 and 100, unless `normalisations` is empty."""
    rows = [
        (
            dataset,
            *(reference or (math.nan, math.nan)),
            SOURCE_TITLES[source] + (f" ({table_name})" if source == "table" else ""),
        )
        for dataset, source, reference, table_name in normalisations
    ]
    unique_rows = list(dict.fromkeys(rows))
    data = pd.DataFrame(unique_rows, columns=["dataset", "random", "expert", "source"])
    data = data.sort_values("dataset", kind="stable", ignore_index=True)
    text = {
        "Dataset": data["dataset"],
        "Random return": data["random"].map(create_number_formatter(".1f")),
        "Expert return": data["expert"].map(create_number_formatter(".1f")),
        "Source": data["source"],
    }
    if rows:
        yield ReportTable("references", "references", "Reference returns", data, pd.DataFrame(text))


def _format_with_interval(row: Row, column: str, decimals: int = 1) -> str:
    """Format `row[column]`, followed by its confidence interval if the row has one."""
    estimate, low, high = (f"{row[name]:.{decimals}f}" for name in (column, "ci_low", "ci_high"))
    return estimate if math.isnan(row["ci_low"]) else f"{estimate} [{low}, {high}]"


def _format_mean_and_std(row: Row, measure: str, scale: float = 1) -> str:
    mean, std = scale * row[f"mean_{measure}"], scale * row[f"std_{measure}"]
    if math.isnan(mean):
        return ""
    return f"{mean:.1f}" if math.isnan(std) else f"{mean:.1f} ± {std:.1f}"


def _format_below_bc_count(row: Row) -> str:
    count = row["below_clone"]  # the number of runs with a lower return than the BC policy
    return f"{BELOW_BC_SYMBOL} {count} of {row['runs']}" if count else ""
