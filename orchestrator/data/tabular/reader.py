"""Conversion of a user's table, in any supported format, into a `Dataset`."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from offsweep.core.errors import InputError, prefix_errors
from offsweep.data import field_validation
from offsweep.data.dataset import Dataset
from offsweep.data.readers import hdf5
from offsweep.data.tabular import column_mapping, tables
from offsweep.data.tabular.concatenation import concatenate_tables
from offsweep.data.tabular.continuity import measure_continuity
from offsweep.data.tabular.episode_boundaries import find_boundaries
from offsweep.data.tabular.file_boundaries import separate_files
from offsweep.data.tabular.file_formats import TableOpener, get_format
from offsweep.data.tabular.library_layouts import convert_library_layout
from offsweep.data.tabular.mapped_table import MappedTable
from offsweep.data.tabular.resets import remove_reset_rows
from offsweep.data.tabular.row_ordering import sort_rows
from offsweep.data.tabular.unused_columns import check_unused_columns
from offsweep.data.transitions import RowArrays, assemble_dataset
from offsweep.spec.datasets import DatasetEntry

MAX_LISTED_COLUMNS = 20


def read_files(
    files: Sequence[Path], entry: DatasetEntry, max_episode_steps: int | None
) -> Dataset:
    """Read `files` as one table. `max_episode_steps` is the environment's, if any."""
    # A text file is read whole. The other formats count only the columns that are used.
    text_files = [file for file in files if get_format(file) == "CSV"]
    field_validation.check_size(sum(file.stat().st_size for file in text_files))
    is_known_name = partial(column_mapping.is_known_name, columns=entry.columns)
    opener = TableOpener(is_known_name, entry.encoding, entry.sheet)
    tables_by_title = {}
    for file, file_title in zip(files, _format_titles(files), strict=True):
        with prefix_errors(file_title) if len(files) > 1 else nullcontext():
            for sheet_title, table in opener.open_tables(file).items():
                title = ", ".join(filter(None, [file_title, sheet_title]))
                tables_by_title[title] = convert_library_layout(table, max_episode_steps)
    input_table = concatenate_tables(tables_by_title, entry.decimal)
    first_title, *other_titles = tables_by_title
    if other_titles:
        note = f"Joined {len(tables_by_title):,} tables, from {first_title} to {other_titles[-1]}."
        input_table = replace(input_table, notes=[note, *input_table.notes])
    dataset = read_table(input_table, entry, max_episode_steps)
    return hdf5.apply_attributes(dataset, input_table.attributes)


def _format_titles(files: Sequence[Path]) -> list[str]:
    """Return each file's path within their common directory."""
    paths = [os.path.normpath(file.absolute()) for file in files]
    directory = os.path.commonpath(list(map(os.path.dirname, paths)))
    return [path[len(directory) :].lstrip(os.sep) for path in paths]


def read_table(
    input_table: tables.InputTable, entry: DatasetEntry, max_episode_steps: int | None
) -> Dataset:
    """Assign column roles, sort the rows, find the episode ends, and drop the reset rows."""
    # An environment, or per-dimension action bounds, fixes which component has which index.
    is_column_order_required = bool(max_episode_steps) or any(
        len(limits) > 1 for limits in entry.action_bounds or []
    )
    table = MappedTable(input_table, entry, is_column_order_required)
    _check_observation_widths(table)
    separate_files(table)
    sort_rows(table)
    boundaries = find_boundaries(table, max_episode_steps)
    check_unused_columns(table, boundaries)
    rows = RowArrays(
        table.read_matrix("observation"),
        table.read_matrix("action"),
        table.read_rewards(),
        boundaries.terminals,
        boundaries.ends,
        table.read_matrix("next_observation") if table.has_role("next_observation") else None,
        log_probs=table.read_vector("log_prob") if table.has_role("log_prob") else None,
    )
    rows, reset_notes = remove_reset_rows(rows, boundaries, table)
    dataset = assemble_dataset(rows)
    if not boundaries.continuity.is_sequential:
        # Flag a timeout wherever the following row does not start from this row's next
        # observation, so that no n-step return spans two unrelated rows.
        continuity = measure_continuity(
            dataset.observations, dataset.next_observations, dataset.ends
        )
        timeouts = (dataset.timeouts | continuity.breaks) & ~dataset.terminals
        dataset = replace(dataset, timeouts=timeouts)

    notes = list(input_table.notes)
    if table.is_reordered:
        notes.append("Sorted the rows into chronological order.")
    notes += [*boundaries.notes, *reset_notes]
    unused_names = [
        input_table.names[index] for index in table.get_unused_indices() if input_table.names[index]
    ]
    unused_names = [name for name in unused_names if name not in hdf5.SIMULATOR_STATE_KEYS]
    if unused_names:
        notes.append(f"Did not use the column(s) {', '.join(unused_names[:MAX_LISTED_COLUMNS])}.")
    return replace(
        dataset,
        observation_names=table.get_component_names("observation"),
        action_names=table.get_component_names("action"),
        notes=[*notes, *dataset.notes],
    )


def _check_observation_widths(table: MappedTable) -> None:
    width = len(table.get_component_names("observation"))
    if table.has_role("next_observation"):
        next_width = len(table.get_component_names("next_observation"))
        if next_width != width:
            raise InputError(
                f"next observations have {next_width} dimensions, but observations have {width}; "
                f"check {table.format_names('next_observation')} under columns.next_observation"
            )
