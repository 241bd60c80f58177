"""The content of a report, in a form that does not depend on which sections it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd
from matplotlib.figure import Figure

from offsweep.reporting import summary_text
from offsweep.reporting.section import ReportSection
from offsweep.reporting.tables import ReportTable


@dataclass(frozen=True, repr=False)
class ReportContent:
    """The text, tables and figures of a report."""

    output_directory: str
    """The URI of the output directory."""
    conclusion: Sequence[str]
    """The paragraphs that open the report and state its main result."""
    notes: Sequence[str]
    """Caveats about the datasets, runs and statistics."""
    runs: pd.DataFrame
    """One row per run, as in runs.parquet."""
    summary: pd.DataFrame
    """Aggregate metrics with 95% confidence intervals, as in summary.csv."""
    profiles: pd.DataFrame
    """Performance profiles (the fraction of runs above each score), as in profiles.csv."""
    pairs: pd.DataFrame
    """The permutation test and probability of improvement for each pair of algorithms."""
    datasets: pd.DataFrame
    """The mean and standard deviation of scores by algorithm and dataset, as in datasets.csv."""
    curves: pd.DataFrame
    """The return and score of each snapshot (a policy saved in training), as in curves.parquet."""
    sections: Mapping[str, ReportSection]
    """The sections of `tune`, `diagnose` and `ope` by name, including the empty ones."""
    tables: Sequence[ReportTable]
    figures: dict[str, Figure]
    """By filename under `figures/`, without the extension."""
    page_html: str = field(compare=False)
    """The content of report.html."""

    @property
    def problems(self) -> list[str]:
        """One line for each run that diverged, failed or is missing."""
        return summary_text.describe_unsuccessful_runs(self.runs)
