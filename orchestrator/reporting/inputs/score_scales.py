"""Validating that imported scores do not mix the 0–1 and 0–100 scales."""

from collections.abc import Mapping

import pandas as pd

from offsweep.core.errors import InputError

# A fraction is a score on the 0–1 scale, and a percentage one on the 0–100 scale.
MAX_FRACTION = 1.5  # the highest plausible fraction
MIN_FRACTION = -0.1  # the lowest plausible fraction
NEAR_RANDOM_SCORE = 0.05  # scores up to this are near 0 on both scales, so imply neither
MAX_EXPERT_MULTIPLE = 5  # a score above this multiple of `expert_score` is on another scale
SCORE_TOLERANCE = 0.5  # points, for rounding between a table's `score` and `return`


def check_scale(rows: pd.DataFrame, expert_score: float | None) -> None:
    """Raise InputError if the scale of one table's scores is ambiguous or inconsistent.

    `rows` has the table's `score`, and `score_from_return`, which is NaN without a return or
    reference returns. `expert_score` is the value of --expert-score, or None if it was omitted.
    """
    scores = rows["score"]
    # A score that agrees with its return is known to be a percentage, however low it is.
    rows = rows.assign(matches_return=(scores - rows["score_from_return"]).abs() <= SCORE_TOLERANCE)
    if (
        not (expert_score or rows["matches_return"].all())
        and 0 < scores.abs().max() <= MAX_FRACTION
    ):
        raise InputError(
            f"no score is above {MAX_FRACTION}, so an expert's score may be 1 and not 100; "
            "give --expert-score 1 or --expert-score 100"
        )
    _check_upper_limit(rows, expert_score or 100)
    _check_against_returns(rows, expert_score or 100)
    if expert_score:
        return
    for column in "algorithm", "dataset":
        for name, subset in rows.groupby(column, sort=False):
            if _is_fractional(subset["score"]) and not subset["matches_return"].all():
                raise InputError(
                    f"the table appears to mix 0–1 and 0–100 scores: every score of the {column} "
                    f"{name} is at most {MAX_FRACTION}, but others reach {scores.max():g}; convert "
                    "them to one scale or, if they are all 0–100 scores, give --expert-score 100"
                )


def check_common_scale(scores_by_table: Mapping[str, pd.Series]) -> None:
    """Raise InputError if the tables differ in scale, since one --expert-score applies to all."""
    percentage_tables = [
        name for name, scores in scores_by_table.items() if scores.max() > MAX_FRACTION
    ]
    for name, scores in scores_by_table.items():
        if percentage_tables and _is_fractional(scores):
            raise InputError(
                f"the tables appear to mix 0–1 and 0–100 scores: every score in {name} is at most "
                f"{MAX_FRACTION}, unlike those in {percentage_tables[0]}; convert them to one "
                "scale or, if they are all 0–100 scores, join the tables and give "
                "--expert-score 100"
            )


def _is_fractional(scores: pd.Series) -> bool:
    """Return whether `scores` fit the 0–1 scale, and their upper quartile is not near 0."""
    is_in_range = scores.between(MIN_FRACTION, MAX_FRACTION).all()
    return bool(is_in_range and scores.quantile(0.75) > NEAR_RANDOM_SCORE)


def _check_upper_limit(rows: pd.DataFrame, expert_score: float) -> None:
    """Raise InputError if score > MAX_EXPERT_MULTIPLE × expert_score.

    This detects a percentage among fractions, and a raw return among D4RL's scores. Percentages
    on any other dataset have no upper limit.
    """
    has_upper_limit = rows["has_d4rl_reference"] | (expert_score <= MAX_FRACTION)
    excessive_rows = rows[has_upper_limit & (rows["score"] > MAX_EXPERT_MULTIPLE * expert_score)]
    if len(excessive_rows):
        row = excessive_rows.iloc[0]
        raise InputError(
            f"score is {row['score']:g} in {row['location']}, but an expert's is {expert_score:g}; "
            "convert all scores to one scale, and put raw returns in a column named return"
        )


def _check_against_returns(rows: pd.DataFrame, expert_score: float) -> None:
    """Reject a table in which some scores are 100 times smaller than their returns imply."""
    scores, scores_from_returns = rows["score"] * 100 / expert_score, rows["score_from_return"]
    error_as_percentage = (scores - scores_from_returns).abs()
    error_as_fraction = (100 * scores - scores_from_returns).abs()
    is_far_from_zero = scores_from_returns > 2 * MAX_FRACTION  # near 0, either scale fits
    is_fraction = is_far_from_zero & (error_as_fraction < error_as_percentage / 10)
    if is_fraction.any():
        row = rows[is_fraction].iloc[0]
        raise InputError(
            f"the table mixes 0–1 and 0–100 scores: score is {row['score']:g} in "
            f"{row['location']}, where the return {row['return']:g} gives "
            f"{row['score_from_return']:.1f}"
        )
