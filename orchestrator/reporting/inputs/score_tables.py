"""Parsing a score table, which has a row per run or, for published results, per mean."""

import html
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from offsweep.core.errors import InputError, find_closest_match
from offsweep.core.names import normalize_unicode
from offsweep.data import field_validation
from offsweep.data.tabular import tables, text_parsing
from offsweep.data.tabular.column_names import fold_name
from offsweep.data.tabular.concatenation import concatenate_tables
from offsweep.data.tabular.file_formats import TableOpener
from offsweep.reporting.inputs.run_roles import drop_selection_runs
from offsweep.spec.datasets import infer_group

RUN_COLUMNS = ("algorithm", "dataset", "seed", "score", "return", "group", "role")
PUBLISHED_COLUMNS = ("algorithm", "dataset", "mean", "std", "n", "source", "group")
NUMERIC_COLUMNS = ("score", "return", "mean", "std")
BLANK_CELLS = ("", "-", "–", "—", "n/a", "N/A", "NA", "nan", "NaN")
# Terminal colour codes and HTML tags, left by copy and paste.
MARKUP = re.compile(r"\x1b\[[\d;]*m|</?(b|i|em|strong|span|code)\b[^>]*>")
MARKDOWN_EMPHASIS = re.compile(r"^([*_`]+)(.+)\1$")


def read_score_rows(source: Path | pd.DataFrame, decimal: str | None) -> pd.DataFrame:
    """Return `algorithm`, `dataset`, `group`, `return`, `score` and each row's `location`.

    Runs also have `seed`. Published results have `std`, `n` and `source`; their mean is `score`.
    """
    reader = _ColumnReader(_open_table(source, decimal), decimal)
    rows = pd.DataFrame({name: reader.parse_labels(name) for name in ("algorithm", "dataset")})
    has_groups = "group" in reader.columns
    rows["group"] = reader.parse_labels("group") if has_groups else rows["dataset"].map(infer_group)
    rows["location"] = list(map(reader.locate_row, rows.index))
    rows["return"] = reader.parse_numbers("return")
    if "mean" in reader.columns:
        rows["score"] = reader.parse_numbers("mean")
        rows["std"] = reader.parse_numbers("std", allow_blank=True)
        rows["n"] = reader.parse_numbers("n", allow_blank=True)
        rows["source"] = reader.parse_labels("source") if "source" in reader.columns else None
        _check_rows(rows, rows["std"] < 0, "std is negative in {location}: {std}")
        return rows

    rows["score"] = reader.parse_numbers("score")
    rows["seed"] = reader.parse_numbers("seed")
    _check_rows(rows, rows["seed"] % 1 != 0, "seed is not an integer in {location}: {seed}")
    rows["seed"] = rows["seed"].astype(np.int64)
    if "role" in reader.columns:  # as in the runs.parquet of a search
        rows["role"] = np.asarray(reader.columns["role"]).astype(str)
        rows = drop_selection_runs(rows).drop(columns="role")
        if rows.empty:
            raise InputError("every row has the role selection, so none counts as a result")
    return rows


class _ColumnReader:
    def __init__(self, table: tables.InputTable, decimal: str | None) -> None:
        indices = _find_column_indices(table)
        self.columns = dict(zip(indices, table.read_columns(list(indices.values())), strict=True))
        self.locate_row = table.locate_row
        if not len(self.columns["algorithm"]):
            raise InputError("the table has no rows")
        numeric_columns = [self.columns[name] for name in NUMERIC_COLUMNS if name in self.columns]
        self._decimal_mark = decimal or text_parsing.infer_decimal_mark(
            list(filter(tables.is_text, numeric_columns)), table.delimiter
        )

    def parse_numbers(self, name: str, allow_blank: bool = False) -> NDArray[np.float64] | float:
        """Return a column's values, with NaN for a blank cell or a missing column."""
        if name not in self.columns:
            return np.nan
        values = self.columns[name]
        is_blank = np.zeros(len(values), np.bool_)
        if tables.is_text(values):
            if allow_blank:
                is_blank = np.isin(np.asarray(values), BLANK_CELLS)
                values = pc.if_else(is_blank, "0", values)
            values = text_parsing.parse_numbers(name, values, self._decimal_mark, self.locate_row)
        elif allow_blank and values.dtype.kind == "f":
            is_blank = np.isnan(values)
            values = np.where(is_blank, 0, values)
        field_validation.validate_vector(name, values, self.locate_row)
        return np.where(is_blank, np.nan, np.asarray(values, np.float64))

    def parse_labels(self, name: str) -> list[str]:
        cells = ["" if pd.isna(cell) else cell for cell in np.asarray(self.columns[name]).tolist()]
        # A workbook stores the name 1 as the number 1.0.
        texts = [f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in cells]
        labels = [normalize_unicode(" ".join(text.split())) for text in texts]
        if "" in labels:
            raise InputError(f"{name} is empty in {self.locate_row(labels.index(''))}")
        _check_consistent_spelling(name, labels, self.locate_row)
        return labels


def _check_rows(rows: pd.DataFrame, is_invalid: pd.Series, template: str) -> None:
    if is_invalid.any():
        raise InputError(template.format_map(rows[is_invalid].iloc[0]))


def _open_table(source: Path | pd.DataFrame, decimal: str | None) -> tables.InputTable:
    if not isinstance(source, Path):
        return tables.wrap_in_memory_data(source)
    if not source.is_file():
        raise InputError("there is no such file to read as a score table")
    opener = TableOpener(lambda name: fold_name(name) in (*RUN_COLUMNS, *PUBLISHED_COLUMNS))
    return concatenate_tables(opener.open_tables(source), decimal)


def _find_column_indices(table: tables.InputTable) -> dict[str, int]:
    """Return the index of each recognised column. Raises InputError for an invalid header."""
    header = list(map(fold_name, table.names))
    is_published = "mean" in header and "seed" not in header
    recognised_names = PUBLISHED_COLUMNS if is_published else RUN_COLUMNS
    for name in recognised_names:
        if header.count(name) > 1:
            raise InputError(f"the column {name} appears twice")
    required_columns = [["algorithm"], ["dataset"]]
    required_columns += [] if is_published else [["seed"], ["score", "return"]]
    for alternatives in required_columns:
        if set(alternatives).isdisjoint(header):
            closest_name = find_closest_match(alternatives[0], set(table.names) - set(RUN_COLUMNS))
            advice = f"; did you mean {closest_name}?" if closest_name else ""
            if alternatives == ["seed"] and not advice:
                advice = "; for published results without seeds, name the columns mean and std"
            raise InputError(f"the header has no column {' or '.join(alternatives)}{advice}")
    return {name: header.index(name) for name in recognised_names if name in header}


def _check_consistent_spelling(
    column: str, labels: Sequence[str], locate: field_validation.RowLocator
) -> None:
    """Raise InputError if two labels differ only in case, markup or surrounding punctuation."""
    first_spellings: dict[str, str] = {}
    for row_index, label in enumerate(labels):
        text = MARKUP.sub("", html.unescape(label))
        text = MARKDOWN_EMPHASIS.sub(r"\2", text)
        canonical = unicodedata.normalize("NFKC", text).casefold().strip(".,;\0 ")
        first_spelling = first_spellings.setdefault(canonical, label)
        if first_spelling != label:
            raise InputError(
                f"{column} is {label} in {locate(row_index)}, but {first_spelling} earlier; "
                "use one spelling, or clearly different names"
            )
