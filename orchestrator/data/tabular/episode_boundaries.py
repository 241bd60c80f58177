"""Episode ends and terminals, combined from all the columns that mark them."""

from dataclasses import dataclass

import numpy as np

from offsweep.core.errors import InputError
from offsweep.data.dataset import BoolArray
from offsweep.data.tabular import timestamps
from offsweep.data.tabular.continuity import Continuity, measure_continuity
from offsweep.data.tabular.mapped_table import MappedTable
from offsweep.data.tabular.row_ordering import ID_ROLES
from offsweep.data.transitions import infer_timeouts

END_FLAG_ROLES = ("timeout", "last", "done")
MAX_UNCHECKED_ID_ROWS = 20  # a longer table's id column is suspect if it differs in most rows
# At least this fraction of a step counter's increments must be within 10% of their median.
MIN_REGULAR_INTERVAL_FRACTION = 0.6


@dataclass(frozen=True)
class EpisodeBoundaries:
    """Each array has one flag per row, true on the last row of an episode."""

    terminals: BoolArray
    ends: BoolArray
    """All episode ends, whether terminal or not."""
    flagged_ends: BoolArray
    """Where a terminal, timeout or other end flag is set."""
    structural_ends: BoolArray
    """Ends implied by the following row: a new id, a decrease in time or step, a `first` flag, or
    an observation that differs from this row's next observation."""
    continuity: Continuity
    has_marked_timeouts: bool
    """Whether the data marks its timeouts, so that `max_episode_steps` was not applied."""
    notes: list[str]


def find_boundaries(table: MappedTable, max_episode_steps: int | None) -> EpisodeBoundaries:
    """Find the episode ends. If no column marks timeouts, apply `max_episode_steps`."""
    terminals = _read_terminals(table)
    flagged_ends = np.any([terminals, *map(table.read_flags, END_FLAG_ROLES)], axis=0)
    structural_ends = np.append(_find_id_changes(table) | table.read_flags("first")[1:], False)
    ends = flagged_ends | structural_ends
    notes = []
    has_end_flag_columns = any(map(table.has_role, END_FLAG_ROLES))
    has_episode_delimiters = table.has_role("episode") or table.has_role("first")

    for role in filter(table.has_role, ("time", "step")):
        restarts, gaps = _find_clock_ends(table, role, ends[:-1])
        end_count = np.count_nonzero((restarts | gaps) & ~ends[:-1])
        if end_count:
            notes.append(
                f"Ended {end_count:,} episode(s) at a gap or restart in {table.format_names(role)}."
            )
        has_episode_delimiters |= bool((restarts & ~terminals[:-1]).any())
        # A time column without gaps means one continuous episode, unless the file format has its
        # own time limit, as D4RL's HDF5 layout does.
        has_episode_delimiters |= role == "time" and (
            bool(gaps.any()) or not table.input_table.default_max_episode_steps
        )
        structural_ends[:-1] |= restarts
        ends[:-1] |= restarts | gaps
    # Delimiters only separate episodes, so the last row is assumed to end one. The exception is if
    # every other end also has a flag: then a last row with no flag is in an unfinished episode.
    if (has_episode_delimiters or table.has_role("file")) and not (
        has_end_flag_columns and flagged_ends.any() and flagged_ends[ends].all()
    ):
        ends[-1] = True

    continuity = _measure_continuity(table, ends)
    unmarked_breaks = continuity.breaks & ~ends
    if not continuity.is_sequential:
        notes.append(
            "Most next observations are not the following row's, so the rows are used as single "
            "transitions. Episodes and returns are counted between the marked ends."
        )
    else:
        structural_ends |= continuity.breaks
        ends |= continuity.breaks
        if unmarked_breaks.any():
            ends[-1] |= not has_end_flag_columns
            notes.append(
                f"Ended {unmarked_breaks.sum():,} episode(s) where the next observation is not "
                "the following row's."
            )

    has_marked_timeouts = (
        has_end_flag_columns or has_episode_delimiters or bool(unmarked_breaks.any())
    )
    max_episode_steps = max_episode_steps or table.input_table.default_max_episode_steps
    if not has_marked_timeouts and max_episode_steps:
        ends |= infer_timeouts(ends, max_episode_steps)
        notes.append(
            f"No column marks timeouts, so episodes were ended after {max_episode_steps:,} steps."
        )
    elif not has_marked_timeouts:
        causes = "a terminal or a file's end" if table.has_role("file") else "a terminal"
        notes.append(
            f"No column marks episodes, times or timeouts, so only {causes} ends an episode."
        )
    return EpisodeBoundaries(
        terminals, ends, flagged_ends, structural_ends, continuity, has_marked_timeouts, notes
    )


def _read_terminals(table: MappedTable) -> BoolArray:
    terminals = table.read_flags("terminal")
    if not table.is_listed("terminal"):
        _check_terminals_exclude_timeouts(table, terminals)
    if table.has_role("discount"):
        has_zero_discount: BoolArray = table.read_vector("discount") == 0
        return terminals | has_zero_discount
    if table.has_role("terminal") or table.is_listed("terminal") or not table.has_role("done"):
        return terminals
    if not table.has_role("timeout"):
        raise InputError(
            f"the column {table.format_names('done')} could mean a failure or a time limit; "
            "name it under columns.terminal if it marks terminal states, or else under "
            "columns.timeout"
        )
    return table.read_flags("done") & ~table.read_flags("timeout")


def _check_terminals_exclude_timeouts(table: MappedTable, terminals: BoolArray) -> None:
    """Reject a terminal column that may be a `done` flag, set on timeouts too."""
    timeouts = table.read_flags("timeout")
    if np.count_nonzero(timeouts) < 2 or not terminals[timeouts].all():
        return
    lengths = np.diff(np.flatnonzero(terminals), prepend=-1)
    has_fixed_length = np.ptp(lengths) == 0 and lengths[0] > 1
    # If the two columns are identical and the episode lengths vary, the terminals are real.
    if not timeouts[terminals].all() or has_fixed_length:
        raise InputError(
            f"{table.format_names('terminal')} is set wherever {table.format_names('timeout')} "
            "is, so it may mark every episode end; if so, name it under columns.done, or else "
            "under columns.terminal"
        )


def _find_id_changes(table: MappedTable) -> BoolArray:
    if not any(map(table.has_role, ID_ROLES)):
        return np.zeros(table.row_count - 1, np.bool_)
    ids = table.read_ids(*ID_ROLES)
    is_name_ambiguous = "episode" not in table.format_names("episode").casefold()
    is_mostly_unique = table.row_count > MAX_UNCHECKED_ID_ROWS and ids.max() > table.row_count / 2
    if is_name_ambiguous and not table.is_listed("episode") and is_mostly_unique:
        raise InputError(
            f"{table.format_names(*ID_ROLES)} changes in most rows, as a measurement would; "
            "name it under columns.episode if it identifies episodes, or else under columns.ignore"
        )
    row = timestamps.find_recurring_id_row(ids)
    if row is not None:
        raise InputError(
            f"{table.format_names(*ID_ROLES)} returns to an earlier episode in "
            f"{table.locate_row(row)}; name the column that orders an episode's rows under "
            "columns.step, or list all the columns that identify an episode under columns.episode"
        )
    changes: BoolArray = ids[1:] != ids[:-1]
    return changes


def _find_clock_ends(
    table: MappedTable, role: str, known_ends: BoolArray
) -> tuple[BoolArray, BoolArray]:
    """Return the masks (restarts, gaps) of the column whose `role` is "time" or "step"."""
    parses = table.read_clock(role)
    is_counter = role == "step"
    clock = timestamps.Clock(
        table.format_names(role), parses, is_counter, table.get_max_gap(role), table.locate_row
    )
    with table.suggest_override(role):
        if is_counter and not table.is_listed(role):
            _check_regular_counter(clock, known_ends)
        return timestamps.find_clock_ends(clock, known_ends, table.has_role("episode"))


def _check_regular_counter(clock: timestamps.Clock, known_ends: BoolArray) -> None:
    """Reject irregular steps: a column named `T` may be a measurement, not a sort key."""
    intervals = timestamps.compute_intervals(clock.parses[0])[~known_ends]
    intervals = intervals[intervals > 0]
    if len(intervals):
        stride = np.quantile(intervals, 0.5, method="lower")
        if np.isclose(intervals, stride, rtol=0.1, atol=0).mean() < MIN_REGULAR_INTERVAL_FRACTION:
            raise InputError(
                f"{clock.name} does not count in equal steps; to order the rows by it, name it "
                "under columns.step"
            )


def _measure_continuity(table: MappedTable, ends: BoolArray) -> Continuity:
    if not table.has_role("next_observation") or table.entry.resets == "marked":
        return Continuity(np.zeros_like(ends), is_sequential=True)
    observations = table.read_matrix("observation")
    return measure_continuity(observations, table.read_matrix("next_observation"), ends)
