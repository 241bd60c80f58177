"""Access to a table's columns by role, with conversion, validation and row reordering.

A role is a key of the dataset entry's `columns`, such as `observation`, `reward` or `episode`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offsweep.core.errors import InputError, format_suggestion, prefix_errors
from offsweep.data import field_validation
from offsweep.data.dataset import BoolArray, IndexArray
from offsweep.data.tabular import column_mapping, tables, text_parsing
from offsweep.data.tabular.column_names import match_name
from offsweep.data.tabular.library_layouts import check_not_pickled
from offsweep.data.tabular.tables import is_text
from offsweep.policy import Array
from offsweep.spec.datasets import DatasetEntry
from offsweep.spec.expressions import Expression

NUMERIC_ROLES = ("observation", "action", "reward", "next_observation", "log_prob", "time")


class MappedTable:
    """An input table with a role for each used column. Reads follow the current row order.

    `is_column_order_required` means that an environment or a list of action bounds fixes the order
    of the observation and action components.
    """

    def __init__(
        self, input_table: tables.InputTable, entry: DatasetEntry, is_column_order_required: bool
    ) -> None:
        self.input_table = input_table
        self.entry = entry
        self._roles = column_mapping.assign_roles(
            input_table.names, entry.columns, is_column_order_required, input_table.layout
        )
        self._operand_indices: dict[str, int] = {}  # of the columns in `reward_expression`
        if entry.reward_expression is None:
            column_mapping.check_has_role(input_table.names, self._roles, "reward")
        else:
            self._roles.pop("reward", None)
            self._operand_indices = _find_operands(entry.reward_expression, input_table.names)
        role_indices = [i for role in self._roles.keys() - {"ignore"} for i in self._roles[role]]
        indices = sorted({*role_indices, *self._operand_indices.values()})
        self._values = dict(zip(indices, input_table.read_columns(indices), strict=True))
        self.row_count = self._check_lengths()
        self._row_order: IndexArray | None = None  # current row index → row index in the file
        self._matrices: dict[str, tuple[Array, list[str]]] = {}
        self._ids: dict[tuple[str, ...], IndexArray] = {}
        self._clocks: dict[str, list[NDArray[Any]]] = {}
        numeric_columns = [
            values for role in NUMERIC_ROLES for _, values in self._list_columns(role)
        ]
        numeric_columns += [self._values[index] for index in self._operand_indices.values()]
        self._decimal_mark = entry.decimal or text_parsing.infer_decimal_mark(
            list(filter(is_text, numeric_columns)), input_table.delimiter
        )

    def has_role(self, role: str) -> bool:
        return role in self._roles

    def is_listed(self, role: str) -> bool:
        """Whether the entry's `columns` sets `role`, either to column names or to null."""
        return role in self.entry.columns.model_fields_set

    def is_null(self, role: str) -> bool:
        """Whether the entry's `columns` sets `role` to null, which disables its inference."""
        return self.is_listed(role) and not self.has_role(role)

    def unassign_role(self, role: str) -> None:
        del self._roles[role]

    def assign_files(self, file_indices: IndexArray) -> None:
        """Add the role `file`, which is part of an episode's id, and is not a column."""
        self._roles["file"] = []
        self._ids["file",] = file_indices

    def get_max_gap(self, role: str) -> float | None:
        """Return `max_gap` for the time column or, if there is none, for the step counter."""
        return None if role == "step" and self.has_role("time") else self.entry.max_gap

    def format_names(self, *role_names: str) -> str:
        """Return the names of the roles' columns, joined by commas for a message."""
        return ", ".join(name for role in role_names for name, _ in self._list_columns(role))

    def get_unused_indices(self) -> list[int]:
        used_indices = {index for indices in self._roles.values() for index in indices}
        used_indices.update(self._operand_indices.values())
        return [index for index in range(len(self.input_table.names)) if index not in used_indices]

    @property
    def is_reordered(self) -> bool:
        return self._row_order is not None

    def reorder_rows(self, order: IndexArray) -> None:
        """Permute the rows for all later reads: new row i is the current row `order[i]`."""
        if (np.diff(order) != 1).any():
            self._row_order = self._apply_order(np.arange(self.row_count))[order]

    def locate_row(self, row: int) -> str:
        """Return the file location of `row`, which is an index in the current order."""
        return self.input_table.locate_row(
            row if self._row_order is None else int(self._row_order[row])
        )

    def read_matrix(self, role: str) -> Array:
        return self._apply_order(self._convert_matrix(role)[0])

    def get_component_names(self, role: str) -> list[str]:
        return self._convert_matrix(role)[1]

    def read_vector(self, role: str) -> Array:
        [(name, values)] = self._list_columns(role)
        numbers = field_validation.validate_vector(
            name, self._convert_numbers(name, values), self.input_table.locate_row
        )
        return self._apply_order(numbers)

    def read_rewards(self) -> Array:
        """Return the reward column, or the values of the entry's `reward_expression`."""
        if self.entry.reward_expression is None:
            return self.read_vector("reward")
        columns = {}
        for name, index in self._operand_indices.items():
            numbers = self._convert_numbers(name, self._values[index])
            field_validation.validate_matrix(name, numbers, self.input_table.locate_row)
            columns[name] = numbers.astype(np.float64, copy=False)
        with prefix_errors("reward_expression"):
            rewards = Expression(self.entry.reward_expression).compute_values(
                columns, self.row_count
            )
            return self._apply_order(
                field_validation.validate_vector("the reward", rewards, self.input_table.locate_row)
            )

    def read_flags(self, role: str) -> BoolArray:
        """Return the flags of `role`: all False if it has no column. Duplicates must agree."""
        with self.suggest_override(role):
            columns = [
                (text_parsing.parse_flags if is_text(values) else field_validation.validate_flags)(
                    name, values, self.input_table.locate_row
                )
                for name, values in self._list_columns(role)
            ] or [np.zeros(self.row_count, np.bool_)]
        for column in columns[1:]:
            differs = column != columns[0]
            if differs.any():
                location = self.input_table.locate_row(int(differs.argmax()))
                raise InputError(
                    f"the columns {self.format_names(role)} differ in {location}; "
                    f"name one under columns.{role}"
                )
        return self._apply_order(columns[0])

    def read_ids(self, *role_names: str) -> IndexArray:
        """Return an id per row: the dense rank of its tuple of values in the roles' columns."""
        used_roles = tuple(filter(self.has_role, role_names))
        if used_roles not in self._ids:
            for role in used_roles:
                if (role,) not in self._ids:
                    with self.suggest_override(role):
                        ranks = [self._rank_ids(*column) for column in self._list_columns(role)]
                    self._ids[role,] = self._combine_ranks(ranks)
            self._ids[used_roles] = self._combine_ranks([self._ids[role,] for role in used_roles])
        return self._apply_order(self._ids[used_roles])

    def read_clock(self, role: str) -> list[NDArray[Any]]:
        """Return a time or step column as one array, or as two if day and month could swap."""
        if role not in self._clocks:
            [(name, values)] = self._list_columns(role)
            with self.suggest_override(role):
                self._clocks[role] = self._convert_clock(name, values)
        return list(map(self._apply_order, self._clocks[role]))

    def read_unused_column(self, index: int) -> NDArray[Any]:
        """Return a column as numbers or times if possible, or else as categorical codes."""
        name, values = self.input_table.names[index], self.input_table.read_column(index)
        if is_text(values):
            with suppress(InputError):
                return self._apply_order(self._convert_clock(name, values)[0])
            values = np.asarray(values.combine_chunks().dictionary_encode().indices)
        return self._apply_order(np.nan_to_num(values.ravel()))

    @contextmanager
    def suggest_override(self, role: str) -> Iterator[None]:
        """If `role` was inferred, append to an `InputError` the advice `columns.{role}: null`."""
        try:
            yield
        except InputError as error:
            if self.is_listed(role):
                raise
            raise InputError(
                f"{error}. If {self.format_names(role)} is not the {role} column, set "
                f"columns.{role}: null"
            ) from None

    def _list_columns(self, role: str) -> list[tuple[str, tables.Column]]:
        return [(self.input_table.names[i], self._values[i]) for i in self._roles.get(role, [])]

    def _apply_order(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if self._row_order is None else values[self._row_order]

    def _check_lengths(self) -> int:
        """Return the row count. Raise InputError unless every used column has that length."""

        def count_rows(role: str) -> dict[str, int]:
            return {name: _count_rows(values) for name, values in self._list_columns(role)}

        lengths = count_rows("observation") | count_rows("action") | count_rows("reward")
        for name, index in self._operand_indices.items():
            lengths[name] = _count_rows(self._values[index])
        field_validation.check_lengths(lengths)
        for role in sorted(self._roles.keys() - {"ignore", "observation", "action", "reward"}):
            if not self.is_listed(role) and not any(count_rows(role).values()):
                self.unassign_role(role)  # a scalar, such as an `episodes` count in an NPZ file
            with self.suggest_override(role):
                field_validation.check_lengths(lengths | count_rows(role))
        return max(lengths.values())

    def _convert_matrix(self, role: str) -> tuple[Array, list[str]]:
        """Return the role's matrix, in file order, and the name of each of its components."""
        if role not in self._matrices:
            blocks = {
                name: field_validation.validate_matrix(
                    name, self._convert_numbers(name, values), self.input_table.locate_row
                )
                for name, values in self._list_columns(role)
            }
            if not self.is_listed(role):
                widths = {name: block.shape[1] for name, block in blocks.items()}
                column_mapping.check_numbered_vectors(role, widths)
            names = [
                f"{name}[{i}]" if block.shape[1] > 1 else name
                for name, block in blocks.items()
                for i in range(block.shape[1])
            ]
            arrays = list(blocks.values())
            self._matrices[role] = np.hstack(arrays) if len(arrays) > 1 else arrays[0], names
        return self._matrices[role]

    def _combine_ranks(self, rank_columns: list[IndexArray]) -> IndexArray:
        """Return the dense rank of each row's tuple of ranks."""
        codes, *other_columns = rank_columns or [np.zeros(self.row_count, np.intp)]
        for ranks in other_columns:
            codes = np.unique(codes * self.row_count + ranks, return_inverse=True)[1]
        return codes

    def _rank_ids(self, name: str, values: tables.Column) -> IndexArray:
        if is_text(values):
            return text_parsing.rank_labels(name, values, self.input_table.locate_row).astype(
                np.intp
            )
        if values.dtype.kind not in "mM":
            field_validation.validate_vector(name, values, self.input_table.locate_row)
        return np.unique(values.ravel(), return_inverse=True)[1]

    def _convert_clock(self, name: str, values: tables.Column) -> list[NDArray[Any]]:
        if is_text(values) and text_parsing.is_timestamp(values):
            return text_parsing.parse_timestamps(name, values, self.input_table.locate_row)
        numbers = self._convert_numbers(name, values)
        if numbers.dtype.kind not in "mM":
            # Discard the float32 result: times need the precision of the original dtype.
            field_validation.validate_vector(name, numbers, self.input_table.locate_row)
        return [numbers.ravel()]

    def _convert_numbers(self, name: str, values: tables.Column) -> NDArray[Any]:
        if is_text(values):
            check_not_pickled(name, values)
            return text_parsing.parse_numbers(
                name, values, self._decimal_mark, self.input_table.locate_row
            )
        return np.asarray(values)


def _count_rows(values: tables.Column) -> int:
    return len(values) if is_text(values) or values.ndim else 0


def _find_operands(expression: str, names: Sequence[str]) -> dict[str, int]:
    """Return the index of each column that `expression` names, preferring an exact match."""
    indices = {}
    for name in Expression(expression).column_names:
        matches = match_name(names, name)
        if len(matches) != 1:
            problem = "several columns named" if matches else "no column"
            raise InputError(
                f"reward_expression: the table has {problem} {name}; "
                f"{'rename one' if matches else format_suggestion(name, names)}"
            )
        [indices[name]] = matches
    return indices
