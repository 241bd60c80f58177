"""Joining the tables of several files or worksheets, which have the same columns, into one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa

from offsweep.core.errors import InputError, prefix_errors
from offsweep.data import field_validation
from offsweep.data.tabular import text_parsing
from offsweep.data.tabular.column_names import fold_name
from offsweep.data.tabular.tables import Column, InputTable, is_text

THREAD_COUNT = 2  # one thread decodes a file while the other runs Python code

ColumnKey = tuple[str, int]
"""A column's case-folded name, and the number of earlier columns with that name."""


def concatenate_tables(tables: Mapping[str, InputTable], decimal_mark: str | None) -> InputTable:
    """Return the rows of `tables`, in order. A table's key names it in error messages."""
    if len(tables) == 1:
        [table] = tables.values()
        return table
    delimiters = {table.delimiter for table in tables.values()}
    if len(delimiters) > 1 and not decimal_mark:
        tables = {title: _convert_to_decimal_point(table) for title, table in tables.items()}
    concatenation = _Concatenation(tables)
    *_, last_table = tables.values()
    return replace(
        last_table,
        names=concatenation.names,
        read_columns=concatenation.read_columns,
        locate_row=concatenation.locate_row,
        delimiter=last_table.delimiter if len(delimiters) == 1 else ",",
        get_shape=concatenation.get_shape,
        get_file_lengths=lambda: concatenation.row_counts,
        notes=list(dict.fromkeys(note for table in tables.values() for note in table.notes)),
    )


class _Concatenation:
    def __init__(self, tables: Mapping[str, InputTable]) -> None:
        self._titles, self._tables = list(tables), list(tables.values())
        first_table = self._tables[0]
        for title, table in tables.items():
            if table.names != first_table.names:
                _check_same_columns(self._titles[0], first_table, title, table)
        index_columns = cache(_index_columns)  # nearly all of the headers are equal
        indices_by_key = [index_columns(tuple(table.names)) for table in self._tables]
        # Unnamed columns, such as an index or a trailing delimiter, may be in only some files.
        keys = [key for key in indices_by_key[0] if all(key in other for other in indices_by_key)]
        self.names = [first_table.names[indices_by_key[0][key]] for key in keys]
        self._column_indices = [[indices[key] for key in keys] for indices in indices_by_key]
        self.row_counts: list[int] = []
        """Of each table. The first read sets them, since a file's arrays can differ in length."""

    def read_columns(self, indices: Sequence[int]) -> list[Column]:
        names = [self.names[index] for index in indices]

        def read_table(table_index: int) -> tuple[list[Column], int]:
            own_indices = [self._column_indices[table_index][index] for index in indices]
            with prefix_errors(self._titles[table_index]):
                columns = self._tables[table_index].read_columns(own_indices)
                return columns, _count_rows(names, columns)

        columns_by_table, row_counts, byte_count = [], [], 0
        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            for columns, row_count in executor.map(read_table, range(len(self._tables))):
                byte_count += sum(column.nbytes for column in columns if not is_text(column))
                field_validation.check_size(byte_count)
                columns_by_table.append(columns)
                row_counts.append(row_count)
        self.row_counts = self.row_counts or row_counts
        # Each column's pieces are released once they are joined.
        pieces_by_column = list(zip(*columns_by_table, strict=True))
        del columns_by_table
        return [self._join_pieces(name, pieces_by_column.pop(0)) for name in names]

    def locate_row(self, row: int) -> str:
        stops = np.cumsum(self.row_counts)
        index = int(stops.searchsorted(row, side="right"))
        own_row = row - stops[index] + self.row_counts[index]
        return f"{self._tables[index].locate_row(int(own_row))} of {self._titles[index]}"

    def get_shape(self, index: int) -> tuple[int, ...] | None:
        pairs = zip(self._tables, self._column_indices, strict=True)
        shapes = [table.get_shape(own_indices[index]) for table, own_indices in pairs]
        known_shapes = [shape for shape in shapes if shape]
        if len(known_shapes) < len(shapes):
            return None
        if set(known_shapes) == {(1,)}:  # a scalar in each file
            return (1,)
        return sum(shape[0] for shape in known_shapes), *known_shapes[0][1:]

    def _join_pieces(self, name: str, pieces: Sequence[Column]) -> Column:
        if not is_text(pieces[0]) and not pieces[0].ndim:
            return pieces[0]  # a scalar in each file
        filled = {self._titles[index]: piece for index, piece in enumerate(pieces) if len(piece)}
        if not filled:
            return pieces[0]
        (first_title, first_piece), *_ = filled.items()
        for title, piece in filled.items():
            if _get_row_shape(piece) != _get_row_shape(first_piece):
                raise InputError(
                    f"a row of {name} has the shape {_get_row_shape(piece)} in {title}, but "
                    f"{_get_row_shape(first_piece)} in {first_title}"
                )
        arrays = list(filled.values())
        if not any(map(is_text, arrays)) and len({a.dtype.kind in "mM" for a in arrays}) == 1:
            return np.concatenate([array.reshape(-1, *first_piece.shape[1:]) for array in arrays])
        chunks = [chunk for array in arrays for chunk in _convert_to_text(array).chunks]
        return pa.chunked_array(chunks, pa.string())


def _index_columns(names: Sequence[str]) -> dict[ColumnKey, int]:
    folded_names = list(map(fold_name, names))
    spellings = Counter(map(fold_name, set(names)))
    counts: Counter[str] = Counter()
    indices = {}
    for index, (name, folded_name) in enumerate(zip(names, folded_names, strict=True)):
        key = folded_name if spellings[folded_name] == 1 else name  # `v` and `V` stay distinct
        indices[key, counts[key]] = index
        counts[key] += 1
    return indices


def _list_missing_names(names: Sequence[str], other_names: Sequence[str]) -> str:
    """Return the `names` that have no column among `other_names`, joined for a message."""
    other_keys = _index_columns(other_names)
    indices = [index for key, index in _index_columns(names).items() if key not in other_keys]
    return ", ".join([names[index] for index in indices if names[index]][:20])


def _check_same_columns(first_title: str, first: InputTable, title: str, table: InputTable) -> None:
    differences = {
        "lacks": _list_missing_names(first.names, table.names),
        "has": _list_missing_names(table.names, first.names),
    }
    if any(differences.values()):
        summary = ", and ".join(f"{verb} {names}" for verb, names in differences.items() if names)
        raise InputError(
            f"{title} has different columns from {first_title}: it {summary}. Make them the same, "
            "or select the data with a narrower path or, in a workbook, sheet"
        )


def _count_rows(names: Sequence[str], columns: Sequence[Column]) -> int:
    """Return the common length of the `columns` that are not scalars."""
    pairs = zip(names, columns, strict=True)
    lengths = {name: len(column) for name, column in pairs if is_text(column) or column.ndim}
    if any(lengths.values()):
        field_validation.check_lengths(lengths)
    return max(lengths.values(), default=0)


def _get_row_shape(column: Column) -> tuple[int, ...]:
    return (1,) if is_text(column) else column.shape[1:] or (1,)


def _convert_to_text(column: Column) -> pa.ChunkedArray:
    if is_text(column):
        return column if column.type == pa.string() else column.cast(pa.string())
    values = column.ravel().astype(np.uint8) if column.dtype == np.bool_ else column.ravel()
    return pa.chunked_array([values]).cast(pa.string())


def _convert_to_decimal_point(table: InputTable) -> InputTable:
    """Give `table` a decimal point, since a file with another delimiter may have another mark."""

    def read_columns(indices: Sequence[int]) -> list[Column]:
        columns = table.read_columns(indices)
        text_columns = list(filter(is_text, columns))
        mark = text_parsing.infer_decimal_mark(text_columns, table.delimiter)
        return [
            text_parsing.convert_to_decimal_point(column, mark) if is_text(column) else column
            for column in columns
        ]

    return replace(table, read_columns=read_columns)
