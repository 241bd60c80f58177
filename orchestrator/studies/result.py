"""The result of a study."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Study:
    """The result of `offsweep.study`."""

    findings: Sequence[str]
    """The conclusions, one paragraph each."""
    table: pd.DataFrame
    """A summary over seeds, with cells formatted as text."""
    runs: pd.DataFrame
    """The numerical results of each seed."""
    figure: Figure


def format_mean_and_sem(values: pd.Series, format_spec: str) -> str:
    """Return "mean ± standard error", or "never" if every value is NaN.

    NaN is the step count of a seed that never reached a loss threshold.
    """
    if values.isna().all():
        return "never"
    return f"{values.mean():{format_spec}} ± {values.sem():{format_spec}}"
