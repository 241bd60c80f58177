"""Detection of rows that span an environment reset. They are dropped, or the data is rejected.

A jump is a transition with an outlying residual under `DynamicsModel`; its score is
|residual| / `DynamicsModel.scale`. A break is a row i where next_observations[i] differs from
observations[i + 1]. `resets: marked` declares that columns mark every reset, and skips detection.
"""

from dataclasses import replace

import numpy as np

from offsweep.core.errors import InputError
from offsweep.data.dataset import BoolArray, IndexArray
from offsweep.data.quality.discontinuities import (
    MIN_JUMP_SCORE,
    DynamicsModel,
    TransitionArrays,
    fit_dynamics_model,
)
from offsweep.data.tabular.episode_boundaries import END_FLAG_ROLES, EpisodeBoundaries
from offsweep.data.tabular.mapped_table import MappedTable
from offsweep.data.transitions import RowArrays

# A jump that recurs at 3 or more episode ends needs only this median score, not MIN_JUMP_SCORE.
MIN_MEDIAN_SCORE = 3.0
MIN_MATCH_FRACTION = 0.9  # of the episodes, for a pattern to count as systematic
SIGNIFICANCE_LEVEL = 0.05
OVERRIDE_HINT = "If the dataset is correct, set resets: marked"


def remove_reset_rows(
    rows: RowArrays, boundaries: EpisodeBoundaries, table: MappedTable
) -> tuple[RowArrays, list[str]]:
    """Return the rows that are valid transitions, and notes about the dropped rows."""
    if table.entry.resets == "marked":
        return rows, []
    _check_action_alignment(rows, table)
    follows_end = np.append(False, rows.ends[:-1])
    is_marked_end = boundaries.flagged_ends | (rows.ends & ~follows_end)
    # A break shows exactly where the reset is, so only the ends without one are examined.
    end_rows = np.flatnonzero((is_marked_end & ~boundaries.continuity.breaks)[:-1])
    model = _fit_model(rows, boundaries, end_rows)
    jump_offset = _find_jump_offset(model, end_rows) if model else None

    reset_rows = _find_padding_rows(rows, table)
    description = "that only hold an episode's final observation"
    if not len(reset_rows):
        reset_rows = _find_autoreset_rows(rows, end_rows, jump_offset, table)
        description = "on which a vector environment was reset"
    if not len(reset_rows):
        _check_flag_alignment(boundaries, end_rows, jump_offset, table)

    spans_reset = np.zeros_like(rows.ends)
    if model:
        spans_reset[model.find_jumps()] = True
        spans_reset[_find_jumps_beside_ends(model, end_rows)] = True
        if not boundaries.continuity.is_sequential:
            spans_reset[_find_sampled_autoreset_rows(rows, model)] = True
    spans_reset[reset_rows] = False
    _check_unmarked_resets(spans_reset & ~rows.ends, table)
    if len(reset_rows):
        note = f"Dropped {len(reset_rows):,} row(s) {description}."
        return _drop_final_observation_rows(rows, reset_rows), [note]

    # Older vector environments store the reset observation as an end's next observation.
    # The evidence is a jump on the end rows, or that most terminal rows have no break.
    terminal_count = np.count_nonzero(rows.terminals[:-1])
    if jump_offset == 0 or np.count_nonzero(rows.terminals[end_rows]) > terminal_count / 2:
        spans_reset[end_rows] = True
    if rows.next_observations is not None and spans_reset.any():
        return replace(rows, has_next=~spans_reset), []
    return rows, []


def _fit_model(
    rows: RowArrays, boundaries: EpisodeBoundaries, end_rows: IndexArray
) -> DynamicsModel | None:
    """Fit the model without `end_rows` and their adjacent rows, which may span a reset."""
    ends = rows.ends | boundaries.continuity.breaks
    if rows.next_observations is None:
        observations = rows.observations
        transitions = TransitionArrays(
            observations[:-1],
            rows.actions[:-1],
            observations[1:],
            is_transition=~ends[:-1],
            ends=ends[:-1],
        )
    else:
        transitions = TransitionArrays(
            rows.observations,
            rows.actions,
            rows.next_observations,
            is_transition=~rows.terminals,
            ends=ends,
        )
    return fit_dynamics_model(
        transitions, excluded_rows=np.concatenate([end_rows - 1, end_rows, end_rows + 1])
    )


def _find_jump_offset(model: DynamicsModel, end_rows: IndexArray) -> int | None:
    """Return the offset (−1, 0 or 1) from `end_rows` at which observations jump, or None."""
    end_rows = end_rows[(end_rows > 0) & (end_rows + 1 < len(model.transitions.ends))]
    if not len(end_rows):
        return None
    scores = {
        offset: float(np.median(model.compute_scores(end_rows + offset))) for offset in (-1, 0, 1)
    }
    min_score = MIN_MEDIAN_SCORE if len(end_rows) >= 3 else MIN_JUMP_SCORE
    for offset in (1, -1):
        is_distinct = scores[offset] > MIN_MEDIAN_SCORE * max(scores[0], scores[-offset])
        if scores[offset] > min_score and is_distinct:
            return offset
    # If both adjacent rows score at least half as high, the model just fits poorly there.
    return 0 if scores[0] > max(min_score, 2 * min(scores[-1], scores[1])) else None


def _find_jumps_beside_ends(model: DynamicsModel, end_rows: IndexArray) -> IndexArray:
    """Find ends that are off by one: the end row does not jump, but an adjacent row does."""
    end_rows = end_rows[(end_rows > 0) & (end_rows + 1 < len(model.transitions.ends))]
    ends_without_jump = end_rows[model.compute_scores(end_rows) < MIN_MEDIAN_SCORE]
    rows = np.concatenate([ends_without_jump - 1, ends_without_jump + 1])
    rows = rows[model.transitions.is_transition[rows]]
    jumps: IndexArray = rows[model.compute_local_scores(rows) > MIN_JUMP_SCORE / 2]
    return jumps


def _is_systematic(is_match: BoolArray, rows: IndexArray) -> bool:
    """Whether `is_match` holds on at least MIN_MATCH_FRACTION of `rows`, and not by chance.

    `base_rate` is the frequency of matches outside `rows`, so p = base_rate ** match_count.
    """
    match_count = np.count_nonzero(is_match[rows])
    if not match_count or match_count < MIN_MATCH_FRACTION * len(rows):
        return False
    base_rate = (np.count_nonzero(is_match) - match_count + 1) / (len(is_match) - len(rows) + 1)
    return bool(base_rate < 0.5 and base_rate**match_count < SIGNIFICANCE_LEVEL)


def _has_zero_reward(rows: RowArrays, table: MappedTable) -> BoolArray:
    """Return where the logged reward may be 0, which is everywhere with a `reward_expression`."""
    has_zero_reward: BoolArray = (rows.rewards == 0) | (not table.has_role("reward"))
    return has_zero_reward


def _is_padding(rows: RowArrays, table: MappedTable) -> BoolArray:
    """Return a mask of the rows whose action and reward are placeholder zeros."""
    is_padding: BoolArray = _has_zero_reward(rows, table) & ~rows.actions.any(axis=1)
    return is_padding


def _check_action_alignment(rows: RowArrays, table: MappedTable) -> None:
    """Reject Dreamer's layout, where a row holds the previous step's action and reward."""
    first_rows = np.flatnonzero(table.read_flags("first"))
    if len(first_rows) and _is_systematic(_is_padding(rows, table), first_rows):
        raise InputError(
            f"the action and the reward are 0 wherever {table.format_names('first')} is set, "
            "so each row may hold the previous step's action and reward; move them, and the end "
            f"flags, up one row. {OVERRIDE_HINT}"
        )


def _find_padding_rows(rows: RowArrays, table: MappedTable) -> IndexArray:
    """Find RLDS's `is_last` rows, which hold the final observation and no action or reward."""
    last_rows = np.flatnonzero(table.read_flags("last"))
    if len(last_rows) and _is_systematic(_is_padding(rows, table), last_rows):
        return last_rows[last_rows > 0]
    return last_rows[:0]


def _find_autoreset_rows(
    rows: RowArrays, end_rows: IndexArray, jump_offset: int | None, table: MappedTable
) -> IndexArray:
    """Find Gymnasium's autoreset steps, which follow an episode end and have reward 0."""
    following_rows: IndexArray = end_rows + 1
    if table.entry.resets == "next_step":
        return following_rows
    has_zero_reward = _has_zero_reward(rows, table)
    if jump_offset == 1 and has_zero_reward[following_rows].mean() >= MIN_MATCH_FRACTION:
        reset_rows: IndexArray = following_rows[has_zero_reward[following_rows]]
        return reset_rows
    if jump_offset is None and _is_systematic(has_zero_reward, following_rows):
        raise InputError(
            f"{table.format_names('reward')} is 0 after each episode's end, as in "
            f"{table.locate_row(int(following_rows[0]))}; if a vector environment was reset on "
            f"those rows, set resets: next_step. {OVERRIDE_HINT}"
        )
    return following_rows[:0]


def _find_sampled_autoreset_rows(rows: RowArrays, model: DynamicsModel) -> IndexArray:
    """Find autoreset steps among unordered transitions, by their zero reward and their jump."""
    candidates = np.flatnonzero((rows.rewards == 0) & ~rows.terminals)
    if len(candidates) and np.median(model.compute_scores(candidates)) > MIN_JUMP_SCORE:
        return candidates
    return candidates[:0]


def _check_flag_alignment(
    boundaries: EpisodeBoundaries, end_rows: IndexArray, jump_offset: int | None, table: MappedTable
) -> None:
    """Raise InputError if the end flags are on two successive rows, or one row early or late."""
    flags = boundaries.flagged_ends
    terminal_rows = np.flatnonzero(boundaries.terminals[:-1])
    flag_pair_rows = terminal_rows[flags[terminal_rows + 1]]
    has_long_episodes = flags.mean() < 0.25  # over 4 rows; else flags are adjacent by chance
    if len(flag_pair_rows) >= max(3, MIN_MATCH_FRACTION * len(terminal_rows)) and has_long_episodes:
        raise InputError(
            f"{table.format_names('terminal', *END_FLAG_ROLES)} mark two successive rows at "
            f"each end, starting at {table.locate_row(int(flag_pair_rows[0]))}; mark only the row "
            "of each episode's last action, and name a flag on first rows under columns.first. "
            f"{OVERRIDE_HINT}"
        )
    unconfirmed_flag_rows = np.flatnonzero((flags & ~boundaries.structural_ends)[:-1])
    is_unflagged_end = np.append(boundaries.structural_ends & ~flags, False)
    for offset, direction in (1, "early"), (-1, "late"):
        shifted_rows = unconfirmed_flag_rows[is_unflagged_end[unconfirmed_flag_rows + offset]]
        if not len(shifted_rows) and jump_offset == offset:
            shifted_rows = end_rows
        if len(shifted_rows):
            names = table.format_names("terminal", *END_FLAG_ROLES, "first", "episode")
            hint = ""
            if offset == 1:
                hint = " If the row after each end is a reset, set resets: next_step."
            raise InputError(
                f"{len(shifted_rows):,} episode end(s) in {names or 'the dataset'} are one row "
                f"{direction}, so transitions cross a reset; the first is "
                f"{table.locate_row(int(shifted_rows[0]))}. Mark the row of each episode's last "
                f"action; a flag on first rows belongs under columns.first.{hint} "
                f"{OVERRIDE_HINT}"
            )


def _check_unmarked_resets(spans_reset: BoolArray, table: MappedTable) -> None:
    if spans_reset.any():
        first_row = int(spans_reset.argmax())
        raise InputError(
            f"{spans_reset.sum():,} transition(s) cross a reset that no column marks: "
            f"{table.format_names('observation')} jump after {table.locate_row(first_row)}."
            f" Mark the episodes in a column, under columns.episode or columns.timeout. "
            f"{OVERRIDE_HINT}"
        )


def _drop_final_observation_rows(rows: RowArrays, dropped_rows: IndexArray) -> RowArrays:
    """Drop `dropped_rows`, whose observations are only the previous rows' next observations."""
    ends, terminals = rows.ends.copy(), rows.terminals.copy()
    rows_with_predecessor = dropped_rows[~rows.ends[dropped_rows - 1]]
    terminals[rows_with_predecessor - 1] |= terminals[rows_with_predecessor]
    ends[dropped_rows - 1] = True
    next_observations, has_next = rows.next_observations, None
    if next_observations is None:
        has_next = np.append(~rows.ends[:-1], False)
        has_next[dropped_rows - 1] = True
        next_observations = rows.observations[np.arange(len(ends)) + has_next]
    is_kept = np.ones_like(ends)
    is_kept[dropped_rows] = False
    return RowArrays(
        rows.observations[is_kept],
        rows.actions[is_kept],
        rows.rewards[is_kept],
        terminals[is_kept],
        ends[is_kept],
        next_observations[is_kept],
        None if has_next is None else has_next[is_kept],
        None if rows.log_probs is None else rows.log_probs[is_kept],
    )
