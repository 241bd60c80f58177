"""Validation of a dataset's arrays, with errors that name the first invalid row."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offsweep.core.errors import InputError
from offsweep.data.dataset import BoolArray
from offsweep.policy import Array

MAX_DATASET_BYTES = 32 * 2**30

RowLocator = Callable[[int], str]
"""Maps a row index to its location in the user's file, such as `line 7`."""


def format_row_index(index: int) -> str:
    return f"row {index} (counted from 0)"


def check_size(declared_bytes: float) -> None:
    """Raise InputError if `declared_bytes`, the size known before loading, is over the limit."""
    if declared_bytes > MAX_DATASET_BYTES:
        raise InputError(
            f"the data takes {declared_bytes / 2**30:,.0f} GiB, "
            f"and the limit for a dataset is {MAX_DATASET_BYTES // 2**30} GiB"
        )


def validate_matrix(
    name: str, values: NDArray[Any], locate_row: RowLocator = format_row_index
) -> Array:
    """Return `values` as a finite float32 array of shape (rows, width), or raise InputError."""
    if values.dtype.kind not in "fiub":
        raise InputError(f"{name} should hold numbers, but its type is {values.dtype}")
    if values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise InputError(
            f"{name} has the shape {values.shape}, but should have a number or a flat vector "
            "in each row; images are not supported"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = np.ascontiguousarray(values, np.float32)
        # A finite sum of squares proves that all values are finite, without a temporary array.
        needs_full_check = not np.isfinite(np.vdot(numbers, numbers))
    numbers = numbers if numbers.ndim == 2 else numbers[:, None]
    if needs_full_check and not np.isfinite(numbers).all():
        is_invalid = ~np.isfinite(numbers)
        row, column = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        value = values.reshape(numbers.shape)[row, column]
        field_name = f"{name}[{column}]" if numbers.shape[1] > 1 else name
        raise InputError(
            f"{field_name} is {value} in {locate_row(int(row))}; it should be a finite number"
        )
    return numbers


def validate_vector(
    name: str, values: NDArray[Any], locate_row: RowLocator = format_row_index
) -> Array:
    """Return `values` as a finite float32 array of shape (rows,), or raise InputError."""
    numbers = validate_matrix(name, values, locate_row)
    if numbers.shape[1] != 1:
        raise InputError(f"{name} has {numbers.shape[1]} numbers in each row, but should have one")
    return numbers[:, 0]


def validate_flags(
    name: str, values: NDArray[Any], locate_row: RowLocator = format_row_index
) -> BoolArray:
    """Return `values` as booleans of shape (rows,). Raise InputError unless each is 0 or 1."""
    if values.dtype == np.bool_ and values.ndim == 1:
        return values
    numbers = validate_vector(name, values, locate_row)
    is_invalid = (numbers != 0) & (numbers != 1)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise InputError(f"{name} is {numbers[row]:g} in {locate_row(row)}; it should be 0 or 1")
    return numbers.astype(np.bool_)


def check_lengths(lengths: dict[str, int]) -> None:
    """Raise InputError unless `lengths` (array name → row count) are all equal and nonzero."""
    (first_name, expected_length), *other_lengths = lengths.items()
    if not expected_length:
        raise InputError(f"{first_name} has no rows")
    for name, length in other_lengths:
        if length != expected_length:
            raise InputError(
                f"{name} has {length:,} rows, but {first_name} has {expected_length:,}, "
                f"so {format_row_index(min(length, expected_length))} is incomplete"
            )
