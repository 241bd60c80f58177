"""Opening a table file in the format that its extension names."""

from collections.abc import Sequence
from pathlib import Path

import h5py

from offsweep.core.errors import InputError
from offsweep.data.tabular import tables
from offsweep.data.tabular.csv_reader import CsvReader
from offsweep.data.tabular.headers import NamePredicate
from offsweep.data.tabular.tables import InputTable
from offsweep.spec.datasets import COMPRESSION_SUFFIXES

FORMATS_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], "CSV"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook"),
    **dict.fromkeys([".parquet", ".pq"], "Parquet"),
    **dict.fromkeys([".hdf5", ".h5"], "HDF5"),
    ".npz": "NPZ",
}


def get_format(path: Path) -> str | None:
    """Return a value of FORMATS_BY_SUFFIX, or None. Only a CSV file can be compressed."""
    if path.suffix.lower() not in COMPRESSION_SUFFIXES:
        return FORMATS_BY_SUFFIX.get(path.suffix.lower())
    return "CSV" if FORMATS_BY_SUFFIX.get(Path(path.stem).suffix.lower()) == "CSV" else None


class TableOpener:
    """Opens files of any format. `is_known_name` finds a header, and the rest are dataset keys."""

    def __init__(
        self,
        is_known_name: NamePredicate,
        encoding: str | None = None,
        sheet_names: Sequence[str] | None = None,
    ) -> None:
        self._is_known_name = is_known_name
        self._sheet_names = sheet_names
        self._csv_reader = CsvReader(encoding, is_known_name)

    def open_tables(self, path: Path) -> dict[str, InputTable]:
        """Return a workbook's tables, under `sheet NAME`, or another file's one table under ""."""
        file_format = get_format(path)
        if file_format == "workbook":
            from offsweep.data.tabular.workbooks import read_worksheets  # rarely needed

            sheets = read_worksheets(path, self._sheet_names, self._is_known_name)
            return {f"sheet {name}": table for name, table in sheets.items()}
        if file_format == "CSV" or path.suffix.lower() == ".zip":
            return {"": self._csv_reader.read_table(path)}
        if file_format == "Parquet":
            return {"": tables.open_parquet_table(path)}
        if file_format == "NPZ":
            return {"": tables.open_npz_table(path)}
        if file_format == "HDF5" or h5py.is_hdf5(path):
            return {"": tables.open_hdf5_table(path)}
        raise InputError(
            "the file extension is not supported; save the file as .csv, .csv.gz, .xlsx, "
            ".parquet, .npz or .hdf5"
        )
