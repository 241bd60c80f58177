"""The main table of a paper: datasets × algorithms, with the mean and standard deviation."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from offsweep.core.names import join_names
from offsweep.reporting.inputs.run_tables import RunTables
from offsweep.reporting.styled_text import DisplayNames, to_styled_text
from offsweep.reporting.table_formats import TableLayout
from offsweep.reporting.tables import ReportTable

SECTION_NAME = "results"
PUBLISHED_SYMBOL = "‡"
INCOMPLETE_SYMBOL = "*"
MISSING_CELL = "–"
ROW_SUFFIXES = {"score": "", "return": " (return)", "success_rate": " (success, %)"}
MAX_DECIMALS = 6


class _Cell(NamedTuple):
    mean: float
    std: float = math.nan
    is_incomplete: bool = False


@dataclass(frozen=True)
class _Row:
    dataset: str
    measure: str
    """A key of ROW_SUFFIXES."""
    dataset_value: float
    """The behaviour policy's result, from the dataset's own episodes."""
    cells: dict[str, _Cell]
    """By the algorithm's label, which for a published result ends in PUBLISHED_SYMBOL."""


def tabulate_results(
    run_tables: RunTables,
    dataset_summary: pd.DataFrame,
    pooled_datasets: Collection[str],
    display_names: DisplayNames,
) -> Iterator[ReportTable]:
    """Yield the table, unless there is no result.

    The last row averages the scores on `pooled_datasets`, which the aggregate metrics also use.
    """
    rows = _collect_rows(run_tables, dataset_summary)
    if not rows:
        return
    labels = [*run_tables.runs["algorithm"].unique(), *_label_published(run_tables.published)]
    used_labels = {label for row in rows for label in row.cells}
    labels = [label for label in dict.fromkeys(labels) if label in used_labels]
    score_rows = [row for row in rows if row.measure == "score"]
    if run_tables.runs["score"].isna().all():  # there are only published scores
        pooled_datasets = [row.dataset for row in score_rows]
    averaged_rows = [row for row in score_rows if row.dataset in pooled_datasets]
    if averaged_rows:
        is_complete = len(averaged_rows) == len({row.dataset for row in rows})
        title = "Average" if is_complete else f"Average of {len(averaged_rows)}"
        rows.append(_average_rows(title, averaged_rows, labels))

    footnotes = []
    if averaged_rows and not is_complete:
        footnotes.append("The average is over the datasets that the aggregate scores use.")
    if any(cell.is_incomplete for row in rows for cell in row.cells.values()):
        footnotes.append(f"{INCOMPLETE_SYMBOL} Some of its runs diverged, failed or are missing.")
    if len(run_tables.published):
        sources = join_names(list(_describe_sources(run_tables.published)))
        footnotes.append(f"{PUBLISHED_SYMBOL} Published, and not tested here: {sources}.")
    has_dataset_values = any(not math.isnan(row.dataset_value) for row in rows)
    header = ["Dataset", "Behaviour policy", *(display_names.get(name, name) for name in labels)]
    text_rows = [_format_row(row, labels) for row in rows]
    text = pd.DataFrame(text_rows, columns=pd.Index(header, dtype=object), dtype=object)
    if not has_dataset_values:
        text = text.iloc[:, [0, *range(2, len(header))]]
    layout = TableLayout(1 + has_dataset_values, bool(averaged_rows), footnotes)
    yield ReportTable(SECTION_NAME, "results", "Results", _to_data(rows, labels), text, layout)


def _collect_rows(run_tables: RunTables, dataset_summary: pd.DataFrame) -> list[_Row]:
    """Return each dataset's scores or else its returns, followed by any success rates."""
    rows: dict[tuple[str, str], _Row] = {}

    def add_cell(dataset: str, measure: str, label: str, cell: _Cell) -> None:
        dataset_value = run_tables.dataset_results.get(dataset, {}).get(measure, math.nan)
        row = rows.setdefault((dataset, measure), _Row(dataset, measure, dataset_value, {}))
        row.cells[label] = cell

    for result in dataset_summary.to_dict("records"):
        main_measure = "return" if math.isnan(result["mean_score"]) else "score"
        for measure in main_measure, "success_rate":
            mean, std = result[f"mean_{measure}"], result[f"std_{measure}"]
            if not math.isnan(mean):
                cell = _Cell(mean, std, is_incomplete=result["done"] < result["runs"])
                add_cell(result["dataset"], measure, result["algorithm"], cell)
    published = run_tables.published
    for label, result in zip(
        _label_published(published), published.to_dict("records"), strict=True
    ):
        add_cell(result["dataset"], "score", label, _Cell(result["score"], result["std"]))
    datasets = dict.fromkeys([*run_tables.runs["dataset"].unique(), *published["dataset"]])
    keys = [(dataset, measure) for dataset in datasets for measure in ROW_SUFFIXES]
    return [rows[key] for key in keys if key in rows]


def _label_published(published: pd.DataFrame) -> list[str]:
    """Return each row's label, with its source if several sources have that algorithm."""
    source_counts = published.groupby("algorithm")["source"].nunique()
    return [
        f"{name} [{source}]{PUBLISHED_SYMBOL}"
        if source_counts[name] > 1
        else name + PUBLISHED_SYMBOL
        for name, source in zip(published["algorithm"], published["source"], strict=True)
    ]


def _describe_sources(published: pd.DataFrame) -> Iterator[str]:
    for source, seed_counts in published.groupby("source", sort=False)["n"]:
        bounds = dict.fromkeys(f"{count:g}" for count in (seed_counts.min(), seed_counts.max()))
        yield f"{source} ({' to '.join(bounds)} seeds)" if seed_counts.notna().any() else source


def _average_rows(title: str, rows: Sequence[_Row], labels: Sequence[str]) -> _Row:
    """Average each column that has a cell in every one of `rows`."""
    cells = {
        label: _Cell(fmean(row.cells[label].mean for row in rows))
        for label in labels
        if all(label in row.cells for row in rows)
    }
    return _Row(title, "score", fmean(row.dataset_value for row in rows), cells)


def _format_row(row: _Row, labels: Sequence[str]) -> list[str]:
    scale = 100 if row.measure == "success_rate" else 1
    decimals = _choose_decimals(row.cells) if row.measure == "return" else 1

    def format_number(value: float) -> str:
        return MISSING_CELL if math.isnan(value) else f"{scale * value:z.{decimals}f}"

    # Means that look equal are all bold.
    best_text = format_number(max((cell.mean for cell in row.cells.values()), default=math.nan))

    def format_cell(cell: _Cell | None) -> str:
        if not cell:
            return MISSING_CELL
        text = format_number(cell.mean)
        is_best = text == best_text and len(row.cells) > 1
        if not math.isnan(cell.std):
            text += f" ± {format_number(cell.std)}"
        return to_styled_text(text + INCOMPLETE_SYMBOL * cell.is_incomplete, is_bold=is_best)

    title = row.dataset + ROW_SUFFIXES[row.measure]
    return [
        title,
        format_number(row.dataset_value),
        *(format_cell(row.cells.get(x)) for x in labels),
    ]


def _choose_decimals(cells: Mapping[str, _Cell]) -> int:
    """Return at least 1, and enough for three significant digits of the largest mean."""
    magnitude = max(abs(cell.mean) for cell in cells.values()) or 10
    return min(MAX_DECIMALS, max(1, 2 - math.floor(math.log10(magnitude))))


def _to_data(rows: Sequence[_Row], labels: Sequence[str]) -> pd.DataFrame:
    """Return the unrounded values: for each algorithm, its mean and then its deviation."""
    names = [label.replace(PUBLISHED_SYMBOL, " (published)") for label in labels]
    columns = ["dataset", "measure", "behaviour_policy"]
    columns += [column for name in names for column in (name, f"{name} std")]
    missing = _Cell(math.nan)
    values = [
        [row.dataset, row.measure, row.dataset_value]
        + [value for label in labels for value in row.cells.get(label, missing)[:2]]
        for row in rows
    ]
    return pd.DataFrame(values, columns=columns)
