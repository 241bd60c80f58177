"""A reader of plain and compressed CSV files, which finds the delimiter and the header line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offsweep.core.errors import PATH_ERRORS, InputError
from offsweep.data import field_validation
from offsweep.data.tabular.headers import MAX_HEADER_SEARCH_ROWS, NamePredicate, score_header
from offsweep.data.tabular.tables import Column, InputTable

DELIMITERS = ",;\t|"
MAX_LINE_CHARACTERS = 2**20
DECOMPRESSION_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile


def _open_zip_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        # macOS adds the directory __MACOSX to an archive.
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        names = [name for name in names if not name.endswith("/")]
        if len(names) != 1:
            raise InputError(f"the archive has {len(names)} files; extract it, and read those")
        return archive.open(names[0])


OPENERS_BY_SUFFIX: Mapping[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
    ".zip": _open_zip_member,
}


class _Header(NamedTuple):
    line_index: int
    line: str
    delimiter: str
    names: list[str]


class CsvReader:
    """Reads every column as text, skipping empty rows.

    The header is the line with the most names for which `is_known_name` is true. Without an
    `encoding`, a file has the one that its byte-order mark states, or else UTF-8.
    """

    def __init__(self, encoding: str | None, is_known_name: NamePredicate) -> None:
        self._encoding = encoding
        self._is_known_name = is_known_name
        self._previous_header: _Header | None = None

    def read_table(self, path: Path) -> InputTable:
        field_validation.check_size(path.stat().st_size)
        encoding = self._encoding or "utf-8"
        try:
            with _open_binary(path) as file:
                encoding = self._encoding or json.detect_encoding(file.read(4))
            header = self._find_header(path, encoding)
            table, skipped_line_numbers = _parse_rows(path, encoding, header)
        except (UnicodeError, LookupError) as error:
            raise InputError(
                f"the file is not text in {encoding.removesuffix('-sig')} ({error}); "
                "save it as UTF-8, or set its encoding, as in `encoding: cp1252`"
            ) from None
        except PATH_ERRORS:
            raise
        except DECOMPRESSION_ERRORS as error:
            raise InputError(f"the file is truncated or corrupt: {error}") from None
        except (csv.Error, pa.ArrowException) as error:
            raise InputError(f"the file is not valid CSV: {error}") from None

        columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
        row_count = len(table)
        empty_rows = _find_empty_rows(columns)

        def read_columns(indices: Sequence[int]) -> list[Column]:
            if not len(empty_rows):
                return [columns[index] for index in indices]
            kept_rows = np.delete(np.arange(row_count), empty_rows)
            return [columns[index].take(kept_rows) for index in indices]

        def locate_row(row: int) -> str:
            # Line numbers start at 1, and the data starts on the line after the header.
            line_numbers = header.line_index + 2 + np.arange(row_count + len(skipped_line_numbers))
            line_numbers = np.setdiff1d(line_numbers, skipped_line_numbers, assume_unique=True)
            return f"line {np.delete(line_numbers, empty_rows)[row]}"

        return InputTable(header.names, read_columns, locate_row, header.delimiter)

    def _find_header(self, path: Path, encoding: str) -> _Header:
        with io.TextIOWrapper(_open_binary(path), encoding) as file:
            line_iterator = iter(lambda: file.readline(MAX_LINE_CHARACTERS).lstrip("\ufeff"), "")
            previous = self._previous_header
            lines = list(islice(line_iterator, previous.line_index + 1 if previous else 0))
            # The search takes longer than parsing a small file, so it is not repeated.
            if previous and lines[previous.line_index :] == [previous.line]:
                return previous
            lines += islice(line_iterator, MAX_HEADER_SEARCH_ROWS - len(lines))
        candidates = [
            _Header(line_index, line, delimiter, [cell.strip() for cell in cells])
            for line_index, line in enumerate(lines)
            for delimiter in DELIMITERS
            for cells in csv.reader([line.lstrip("#")], delimiter=delimiter, skipinitialspace=True)
        ]
        if not any(any(header.names) for header in candidates):
            raise InputError("the file is empty")
        self._previous_header = max(
            candidates, key=lambda header: score_header(header.names, self._is_known_name)
        )
        return self._previous_header


def _open_binary(path: Path) -> Any:
    return OPENERS_BY_SUFFIX.get(path.suffix.lower(), lambda path: path.open("rb"))(path)


def _find_empty_rows(columns: Sequence[Column]) -> Any:
    if pc.min(pc.binary_length(columns[-1])).as_py() != 0:  # one column usually rules them out
        return np.zeros(0, np.intp)
    is_empty = reduce(pc.and_, (pc.equal(column, "") for column in columns))
    return np.flatnonzero(is_empty)


def _parse_rows(path: Path, encoding: str, header: _Header) -> tuple[pa.Table, list[int]]:
    """Return the rows below the header, and the numbers of the skipped lines.

    A line is skipped if it has the wrong number of cells and all of them are blank.
    """
    invalid_rows, skipped_line_numbers = [], []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" \t{header.delimiter}\x1a"):  # \x1a is the DOS end-of-file character
            invalid_rows.append(row)
            return "error"
        skipped_line_numbers.append(row.number)
        return "skip"

    placeholder_names = [str(index) for index in range(len(header.names))]
    options = (
        pyarrow.csv.ReadOptions(
            skip_rows=header.line_index + 1,
            column_names=placeholder_names,
            encoding=encoding,
            use_threads=False,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=handle_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(placeholder_names, pa.string())),
    )
    try:
        if path.suffix.lower() not in OPENERS_BY_SUFFIX:
            return pyarrow.csv.read_csv(path, *options), skipped_line_numbers
        with _open_binary(path) as file:
            content = _read_within_limit(file)
        return pyarrow.csv.read_csv(pa.BufferReader(content), *options), skipped_line_numbers
    except pa.ArrowInvalid as error:
        if "invalid UTF8" in str(error):
            raise UnicodeError("a cell has an invalid byte") from None
        if not invalid_rows:
            raise
        row = invalid_rows[0]
        raise InputError(
            f"line {row.number} has {row.actual_columns} cell(s), but the header in "
            f"line {header.line_index + 1} has {len(header.names)}; "
            "the file may be truncated, or that line is not data"
        ) from None


def _read_within_limit(file: Any) -> bytearray:
    """Decompress `file`, whose size is unknown until it has been read."""
    content = bytearray()
    while chunk := file.read(2**24):
        content += chunk
        field_validation.check_size(len(content))
    return content
