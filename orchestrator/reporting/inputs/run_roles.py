"""Filters on a run's role.

Selection runs choose the hyperparameters in a `tune` search. Their scores are biased upwards by
that choice, so a report never counts them as results.
"""

import pandas as pd

SELECTION_ROLE = "selection"
IMPORTED_ROLE = "imported"
"""The role of the rows that come from a score table, not from a store."""


def get_selection_mask(runs: pd.DataFrame) -> pd.Series:
    """Return a boolean Series that is true for the selection runs. `runs` needs a `role` column."""
    return runs["role"] == SELECTION_ROLE


def drop_selection_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `runs` that count as results."""
    return runs[~get_selection_mask(runs)]
