"""Parsing of numbers, flags and timestamps from text columns."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from offsweep.core.errors import InputError
from offsweep.core.names import get_natural_sort_key, normalize_unicode
from offsweep.data.field_validation import RowLocator

SAMPLE_ROW_COUNT = 1000  # nearly always enough to determine the decimal mark
# Decimal mark → a regex of its thousands separators. U+00A0 and U+202F are no-break spaces.
THOUSANDS_SEPARATORS = {".": "[, '\u00a0\u202f]", ",": "[. '\u00a0\u202f]"}
TRUE_STRINGS = ("1", "1.0", "1,0", "true", "yes", "t", "y")
FALSE_STRINGS = ("0", "0.0", "0,0", "false", "no", "f", "n")

TextColumn: TypeAlias = pa.ChunkedArray


def infer_decimal_mark(columns: Sequence[TextColumn], delimiter: str | None) -> str:
    """Return the decimal mark under which most cells parse as numbers.

    Raise InputError if the cells do not determine whether the comma in 1,234 is a decimal mark.
    """
    for row_limit in (SAMPLE_ROW_COUNT, None):  # a sample first, and then all rows
        match_counts = {
            decimal_mark: sum(
                pc.sum(_is_number(column[:row_limit], decimal_mark), min_count=0).as_py()
                for column in columns
            )
            for decimal_mark in THOUSANDS_SEPARATORS
        }
        if match_counts["."] != match_counts[","]:
            return max(match_counts, key=match_counts.__getitem__)
    # Both marks parse equally many cells. If commas separate the fields, or the file is not CSV, a
    # point is taken as the decimal mark, so only a comma is ambiguous.
    ambiguous_pattern = "," if delimiter in (",", None) else "[.,]"
    for column in columns:
        is_ambiguous = pc.and_(
            pc.match_substring_regex(column, ambiguous_pattern), _is_number(column, ".")
        )
        if examples := column.filter(is_ambiguous)[:1].to_pylist():
            raise InputError(
                f"{examples[0]} could have a decimal mark or a thousands separator, and no other "
                'number determines which; set decimal: "." or decimal: ","'
            )
    return "."


def parse_numbers(
    name: str, cells: TextColumn, decimal_mark: str, locate_row: RowLocator
) -> NDArray[np.float64]:
    if decimal_mark == ".":
        with suppress(pa.ArrowInvalid):
            return np.asarray(cells.cast(pa.float64()))
    if pc.all(pc.is_in(pc.utf8_lower(cells), pa.array(["true", "false"]))).as_py():
        return parse_flags(name, cells, locate_row).astype(np.float64)
    _check_cells(_is_number(cells, decimal_mark), name, cells, locate_row, "a number")
    return np.asarray(_remove_number_formatting(cells, decimal_mark).cast(pa.float64()))


def convert_to_decimal_point(cells: TextColumn, decimal_mark: str) -> TextColumn:
    """Rewrite the cells that are numbers with a decimal point and no thousands separator."""
    plain_numbers = _remove_number_formatting(cells, decimal_mark)
    return pc.if_else(_is_number(cells, decimal_mark), plain_numbers, cells)


def _remove_number_formatting(cells: TextColumn, decimal_mark: str) -> TextColumn:
    digits = pc.replace_substring_regex(cells, THOUSANDS_SEPARATORS[decimal_mark], "")
    return pc.replace_substring(pc.replace_substring(digits, ",", "."), "−", "-")


def parse_flags(name: str, cells: TextColumn, locate_row: RowLocator) -> NDArray[np.bool_]:
    lowercase_cells = pc.utf8_lower(cells)
    _check_cells(
        pc.is_in(lowercase_cells, pa.array(TRUE_STRINGS + FALSE_STRINGS)),
        name,
        cells,
        locate_row,
        "0, 1, true or false",
    )
    return np.asarray(pc.is_in(lowercase_cells, pa.array(TRUE_STRINGS)))


def rank_labels(name: str, cells: TextColumn, locate_row: RowLocator) -> NDArray[Any]:
    """Return a code for each distinct text, in natural order: `run9` comes before `run10`."""
    _check_cells(pc.not_equal(cells, ""), name, cells, locate_row, "non-empty")
    spellings = pc.unique(cells)
    labels = list(map(normalize_unicode, spellings.to_pylist()))
    ranks = {label: rank for rank, label in enumerate(sorted({*labels}, key=get_natural_sort_key))}
    return np.take([ranks[label] for label in labels], np.asarray(pc.index_in(cells, spellings)))


def is_timestamp(cells: TextColumn) -> bool:
    """Whether a time column needs `parse_timestamps`: its first cell is not a number."""
    return len(cells) > 0 and not any(
        _is_number(cells[:1], decimal_mark)[0].as_py() for decimal_mark in THOUSANDS_SEPARATORS
    )


def parse_timestamps(name: str, cells: TextColumn, locate_row: RowLocator) -> list[NDArray[Any]]:
    """Return one array of times per valid date format: two if day and month could swap."""
    import pandas as pd  # slow to import, and an HDF5 or NPZ file does not need it
    from pandas.tseries.api import guess_datetime_format

    text, first_cell = cells.to_pandas(), cells[0].as_py()
    formats = ["ISO8601"]
    if not first_cell[:4].isdecimal():  # does not start with a year
        with warnings.catch_warnings(action="ignore"):  # pandas warns if it overrides dayfirst
            guesses = {
                guess_datetime_format(first_cell, dayfirst=is_day_first)
                for is_day_first in (False, True)
            }
        formats = sorted(guess for guess in guesses if guess) or ["%H:%M:%S.%f", "%H:%M:%S"]
    parses = [
        pd.to_datetime(text, format=time_format, errors="coerce", utc=True)
        for time_format in formats
    ]
    best_parse = min(parses, key=lambda times: times.isna().sum())
    _check_cells(
        pa.array(best_parse.notna()), name, cells, locate_row, "a number or an ISO 8601 time"
    )
    return [times.dt.tz_localize(None).to_numpy() for times in parses if times.notna().all()]


def _is_number(cells: TextColumn, decimal_mark: str) -> pa.ChunkedArray:
    integer_pattern = rf"([1-9]\d{{0,2}}({THOUSANDS_SEPARATORS[decimal_mark]}\d{{3}})+|\d+)"
    digits = rf"({integer_pattern}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)"
    return pc.match_substring_regex(cells, rf"^[-+−]?{digits}([eE][-+−]?\d+)?$")


def _check_cells(
    is_valid: Any, name: str, cells: TextColumn, locate_row: RowLocator, expected: str
) -> None:
    """Raise InputError for the first row in which `is_valid` is false."""
    row = pc.index(is_valid, False).as_py()
    if row >= 0:
        cell = cells[row].as_py()
        actual = repr(cell[:40]) if cell else "empty"
        raise InputError(f"{name} is {actual} in {locate_row(row)}; it should be {expected}")
