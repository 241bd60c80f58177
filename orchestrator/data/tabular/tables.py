"""A common interface to tables of any format, as named columns that are read lazily."""

import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from offsweep.core.errors import InputError
from offsweep.core.names import normalize_unicode
from offsweep.core.reference_scores import D4RL_MAX_EPISODE_STEPS
from offsweep.data import field_validation
from offsweep.data.readers import hdf5

Column = Any
"""A NumPy array, or an Arrow array of text."""


@dataclass(frozen=True)
class InputTable:
    names: Sequence[str]
    """The column names in file order, in Unicode's NFC. They may contain duplicates."""
    read_columns: Callable[[Sequence[int]], list[Column]]
    """Reads the columns at some indices into `names`."""
    locate_row: field_validation.RowLocator = field_validation.format_row_index
    """Formats a row index for an error message, such as "line 7"."""
    delimiter: str | None = None
    """The field separator of a CSV file. None for other formats."""
    get_shape: Callable[[int], tuple[int, ...] | None] = lambda index: None
    """Returns a column's shape without reading it. None in CSV and Parquet: one cell per row."""
    layout: Mapping[str, str] = field(default_factory=dict)
    """Role → the column name that the format prescribes, such as D4RL's `rewards` for reward."""
    default_max_episode_steps: int | None = None
    """The format's episode length limit, used if there is no timeout column or environment."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The attributes of an HDF5 file."""
    get_file_lengths: Callable[[], Sequence[int]] = list
    """Returns each file's row count, once a table of several files has been read."""
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", list(map(normalize_unicode, self.names)))

    def read_column(self, index: int) -> Column:
        [column] = self.read_columns([index])
        return column


def is_text(column: Column) -> bool:
    return isinstance(column, pa.ChunkedArray)


def wrap_in_memory_data(data: Any) -> InputTable:
    """Wrap a pandas DataFrame, or a mapping of names to arrays."""
    if not hasattr(data, "items"):
        raise InputError(f"data should be a DataFrame or a mapping of arrays, not {type(data)}")
    items = list(data.items())
    for name in getattr(getattr(data, "index", None), "names", ()):  # a DataFrame's named index
        if name is not None and name not in data:
            items.append((name, data.index.get_level_values(name)))

    def read_column(index: int) -> Column:
        name, values = items[index]
        if np.isscalar(values):
            return np.asarray(values)
        is_array = isinstance(data, Mapping) and hasattr(values, "__array__")
        if is_array:
            array = np.asarray(values)
            if array.dtype.kind not in "OUS":  # not objects or strings
                return array
        try:
            return _convert_arrow_column(str(name), pa.chunked_array(pa.array(values)))
        except (pa.ArrowException, TypeError) as error:
            raise InputError(f"{name} is not a column of one type: {error}") from None

    def get_shape(index: int) -> tuple[int, ...]:
        values = items[index][1]
        is_list = isinstance(values, list | tuple)
        return (len(values),) if is_list else getattr(values, "shape", ()) or (1,)

    names = [str(name) for name, _ in items]
    return InputTable(names, lambda indices: list(map(read_column, indices)), get_shape=get_shape)


def open_hdf5_table(path: Path) -> InputTable:
    """Open a file's arrays as columns. Those in groups get names such as `infos/qpos`."""
    with hdf5.open_file(path) as file:
        shapes = {name: array.shape or (1,) for name, array in hdf5.list_arrays(file).items()}
        attributes = {name: file.attrs[name] for name in hdf5.ATTRIBUTES if name in file.attrs}
    names = list(shapes)

    def read_array(array: h5py.Dataset) -> Column:
        if h5py.check_string_dtype(array.dtype) and array.ndim == 1:
            return pa.chunked_array([array.asstr(errors="backslashreplace")[()]], pa.string())
        return np.asarray(array[()])

    def read_columns(indices: Sequence[int]) -> list[Column]:
        with hdf5.open_file(path) as file:
            arrays = [file[names[index]] for index in indices]
            field_validation.check_size(sum(array.nbytes for array in arrays))
            return list(map(read_array, arrays))

    return InputTable(
        names,
        read_columns,
        get_shape=lambda index: shapes[names[index]],
        layout=hdf5.KEYS_BY_ROLE,
        default_max_episode_steps=D4RL_MAX_EPISODE_STEPS,
        attributes=attributes,
    )


def open_npz_table(path: Path) -> InputTable:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.namelist() if member.endswith(".npy")]
            headers = [_read_header(archive, member) for member in members]
            field_validation.check_size(
                sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers)
            )
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"the file is truncated, corrupt or not NPZ: {error}") from None

    def read_column(index: int) -> Column:
        try:
            with zipfile.ZipFile(path) as archive, archive.open(members[index]) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # zipfile, zlib and NumPy raise different types
            if "allow_pickle" in str(error):
                error = ValueError("the array holds Python objects, and pickles are never loaded")
            raise InputError(f"{members[index]} cannot be read: {error}") from None
        return (
            pa.chunked_array([array.astype(str)])
            if array.dtype.kind in "US" and array.ndim == 1
            else array
        )

    names = [member.removesuffix(".npy") for member in members]
    return InputTable(
        names,
        lambda indices: list(map(read_column, indices)),
        get_shape=lambda index: headers[index][0] or (1,),
    )


def open_parquet_table(path: Path) -> InputTable:
    def make_corruption_error(error: Exception) -> InputError:
        return InputError(f"the file is truncated, corrupt or not Parquet: {error}")

    try:
        with pa.OSFile(str(path)) as source:  # quicker than letting Arrow resolve a file system
            file = pq.ParquetFile(source)
            metadata, schema = file.metadata, file.schema_arrow
    except (pa.ArrowException, OSError) as error:
        raise make_corruption_error(error) from None
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(i) for group in row_groups for i in range(metadata.num_columns)]
    # Dictionary encoding can understate the decoded size, so count at least 4 bytes per value.
    field_validation.check_size(
        sum(max(4 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
    )
    # A column of the null type has no value in any row, like RLlib's `agent_id`.
    names = [column.name for column in schema if not pa.types.is_null(column.type)]

    def read_columns(indices: Sequence[int]) -> list[Column]:
        selected_names = [names[index] for index in indices]
        try:
            with pa.OSFile(str(path)) as source:
                file = pq.ParquetFile(
                    source, metadata=metadata, pre_buffer=False, page_checksum_verification=True
                )
                table = file.read(selected_names, use_threads=False)
            first_indices = map(table.schema.names.index, selected_names)
            return list(
                map(_convert_arrow_column, selected_names, map(table.column, first_indices))
            )
        except (pa.ArrowException, OSError) as error:
            raise make_corruption_error(error) from None

    return InputTable(names, read_columns)


def _read_header(archive: zipfile.ZipFile, member: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    with archive.open(member) as file:
        npy_format = np.lib.format
        is_version_1 = npy_format.read_magic(file) == (1, 0)
        read_header = (
            npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        )
        shape, _, dtype = read_header(file)
    return shape, dtype


def _convert_arrow_column(name: str, column: pa.ChunkedArray) -> Column:
    if isinstance(column.type, pa.BaseExtensionType):  # such as the tensors that Ray Data writes
        chunks = [chunk.storage for chunk in column.chunks]
        column = pa.chunked_array(chunks, column.type.storage_type)
    if column.null_count and not pa.types.is_floating(column.type):  # there, a null becomes NaN
        row = pc.index(column.is_null(), True).as_py()
        raise InputError(f"{name} is empty or NaN in {field_validation.format_row_index(row)}")
    arrow_type = column.type
    if pa.types.is_dictionary(arrow_type):
        return _convert_arrow_column(name, column.cast(arrow_type.value_type))
    if pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type):
        return column
    if pa.types.is_decimal(arrow_type):
        return column.cast(pa.float64()).to_numpy()
    if (
        pa.types.is_list(arrow_type)
        or pa.types.is_large_list(arrow_type)
        or pa.types.is_fixed_size_list(arrow_type)
    ):
        widths = pc.list_value_length(column).to_numpy()
        is_ragged = widths != widths[:1]
        if is_ragged.any():
            row = int(is_ragged.argmax())
            raise InputError(
                f"{name} has {widths[row]} numbers in {field_validation.format_row_index(row)}, "
                f"but {widths[0]} in the first row"
            )
        return pc.list_flatten(column).to_numpy().reshape(len(column), widths.max(initial=0))
    return column.to_numpy()
