"""A reader of Excel and OpenDocument workbooks, which gives one table per worksheet."""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import python_calamine as calamine

from offsweep.core.errors import InputError, format_suggestion
from offsweep.core.names import normalize_unicode
from offsweep.data import field_validation
from offsweep.data.tabular.headers import MAX_HEADER_SEARCH_ROWS, NamePredicate, score_header
from offsweep.data.tabular.tables import Column, InputTable

Rows = list[list[Any]]


def read_worksheets(
    path: Path, sheet_names: Sequence[str] | None, is_known_name: NamePredicate
) -> dict[str, InputTable]:
    """Return the tables of `sheet_names`, by name.

    By default, these are the visible worksheets that have more than half as many known column
    names as the best one. That excludes a sheet of notes or a summary.
    """
    try:
        rows_by_sheet = _read_sheets(path, sheet_names)
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"the file is truncated, corrupt, encrypted or not a workbook: {error}"
        ) from None
    tables = {name: _build_table(rows, is_known_name) for name, rows in rows_by_sheet.items()}
    if not tables:
        raise InputError("the workbook is empty")
    if sheet_names:
        return tables
    scores = {name: score_header(table.names, is_known_name)[0] for name, table in tables.items()}
    first_name = max(scores, key=scores.__getitem__)
    skipped_names = [
        name for name in tables if 2 * scores[name] <= scores[first_name] and name != first_name
    ]
    if skipped_names:
        note = f"Did not use the sheet(s) {', '.join(skipped_names)}."
        tables[first_name] = replace(tables[first_name], notes=[note])
    return {name: table for name, table in tables.items() if name not in skipped_names}


def _read_sheets(path: Path, sheet_names: Sequence[str] | None) -> dict[str, Rows]:
    """Return the cells of each sheet that is not empty."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            field_validation.check_size(sum(member.file_size for member in archive.infolist()))
    with calamine.CalamineWorkbook.from_path(path) as workbook:
        sheets = {normalize_unicode(sheet.name): sheet for sheet in workbook.sheets_metadata}
        for name in sheet_names or []:
            if name not in sheets:
                raise InputError(f"there is no sheet {name}; {format_suggestion(name, sheets)}")
        visible_names = [
            name
            for name, sheet in sheets.items()
            if sheet.visible == calamine.SheetVisibleEnum.Visible
            and sheet.typ == calamine.SheetTypeEnum.WorkSheet
        ]
        has_merged_cells = path.suffix.lower() != ".ods"  # calamine does not read that format's
        rows_by_sheet = {}
        for name in sheet_names or visible_names:
            sheet = workbook.get_sheet_by_name(
                sheets[name].name, load_merged_cells=has_merged_cells
            )
            rows_by_sheet[name] = sheet.to_python(skip_empty_area=False)
            if has_merged_cells:
                _fill_merged_cells(rows_by_sheet[name], sheet.merged_cell_ranges)
    return {name: rows for name, rows in rows_by_sheet.items() if rows}


def _fill_merged_cells(rows: Rows, ranges: Sequence[Any]) -> None:
    """Copy a vertically merged cell's value, which only its top row holds, to its other rows."""
    for (top, column), (bottom, _) in ranges:
        for row in rows[top + 1 : bottom + 1]:
            if column < len(row):
                row[column] = rows[top][column]


def _build_table(rows: Rows, is_known_name: NamePredicate) -> InputTable:
    candidates = [list(map(_format_cell, row)) for row in rows[:MAX_HEADER_SEARCH_ROWS]]
    header = max(candidates, key=lambda cells: score_header(cells, is_known_name))
    first_index = candidates.index(header) + 1
    row_indices = [
        index
        for index in range(first_index, len(rows))
        if any(not isinstance(cell, str) or cell.strip() for cell in rows[index])
    ]
    columns = [
        _convert_cells([rows[index][column_index] for index in row_indices])
        for column_index in range(len(header))
    ]
    return InputTable(
        header,
        lambda indices: [columns[index] for index in indices],
        lambda row: f"row {row_indices[row] + 1}",
    )


def _convert_cells(cells: list[Any]) -> Column:
    """Return a column of numbers or of times if its cells have one type, or else of text."""
    types = set(map(type, cells))
    if types <= {int, float, bool}:
        return np.array(cells, np.float64)
    if types <= {date, datetime}:  # a time at midnight is read as a date
        return np.array(cells, "datetime64[us]")
    if types <= {time, timedelta}:
        durations = [
            datetime.combine(date.min, cell) - datetime.min if isinstance(cell, time) else cell
            for cell in cells
        ]
        return np.array(durations, "timedelta64[us]")
    return pa.chunked_array([list(map(_format_cell, cells))], pa.string())


def _format_cell(cell: Any) -> str:
    if not isinstance(cell, float):
        return str(cell).strip()
    if cell.is_integer():
        return str(int(cell))
    # 1.234 becomes 1234e-3, which does not depend on the decimal mark of the text cells beside it.
    sign, digits, exponent = Decimal(repr(cell)).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
