"""The `report` function, the `Report` class, and the list of report sections."""

import html
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field

from offsweep.algorithms.field_types import Positive
from offsweep.core.validation import validate_arguments
from offsweep.diagnosis import report_section as diagnosis_section
from offsweep.diagnosis.records import DiagnosisRecord
from offsweep.policy_evaluation import recommendation
from offsweep.policy_evaluation import report_section as ope_section
from offsweep.policy_evaluation.records import OPERecord
from offsweep.reporting import identifiability, results_table, writer
from offsweep.reporting.builder import build_report
from offsweep.reporting.content import ReportContent
from offsweep.reporting.section import ReportSection, SectionBuilder, SectionContext
from offsweep.reporting.statistics import bootstrap
from offsweep.tuning import report_section as tuning_section


def _build_identifiability_section(context: SectionContext) -> ReportSection:
    """Merge the tests of `diagnose` and `ope`. Those of `ope` take precedence."""
    if not context.single_sweep:
        return identifiability.EMPTY_SECTION
    store, manifest = context.single_sweep
    stages_by_dataset: dict[str, dict[str, str]] = defaultdict(dict)
    for record in (
        store.read_latest_record(manifest.name, DiagnosisRecord),
        store.read_latest_record(manifest.name, OPERecord),
    ):
        for dataset, stages in record.identifiability.items() if record else []:
            stages_by_dataset[dataset] |= stages
    return identifiability.build_identifiability_section(store, manifest, stages_by_dataset)


SECTION_BUILDERS: Sequence[SectionBuilder] = (
    tuning_section.build_report_section,
    recommendation.build_report_section,
    _build_identifiability_section,
    diagnosis_section.build_report_section,
    ope_section.build_report_section,
)
"""In the order of the HTML page."""


class Report(ReportContent):
    """A report's content, with named attributes for the results of the built-in sections."""

    @property
    def results(self) -> pd.DataFrame:
        """The results table, as in tables/results.csv. It is empty if nothing has been scored."""
        tables = (table for table in self.tables if table.section == results_table.SECTION_NAME)
        return next((table.data for table in tables), pd.DataFrame())

    @property
    def verdicts(self) -> pd.DataFrame:
        """After `tune`: the selected settings' test against each competitor, on unused seeds."""
        return self.sections[tuning_section.SECTION].data

    @property
    def winning_spec(self) -> dict[str, Any] | None:
        """After `tune`: the spec of the selected settings (best.yaml), with absolute paths."""
        section = self.sections[tuning_section.SECTION]
        assert isinstance(section, tuning_section.SearchSection)
        return section.winning_spec

    @property
    def critics(self) -> pd.DataFrame:
        """After `diagnose`: each critic's verdict and measurements."""
        return self.sections[diagnosis_section.SECTION_NAME].data

    @property
    def diagnosis_lines(self) -> Sequence[str]:
        """After `diagnose`: lines of text that give the verdicts and what was skipped."""
        return list(self.sections[diagnosis_section.SECTION_NAME].lines)

    @property
    def estimates(self) -> pd.DataFrame:
        """After `ope`: one row per run and estimator."""
        return self.sections[ope_section.SECTION_NAME].data

    @property
    def ope_lines(self) -> Sequence[str]:
        """After `ope`: lines of text that explain the estimates, including rejected ones."""
        return list(self.sections[ope_section.SECTION_NAME].lines)

    @property
    def identifiability(self) -> pd.DataFrame:
        """After `diagnose` or `ope`: whether each action's effect is identified, per dataset."""
        return self.sections[identifiability.SECTION_NAME].data

    @property
    def recommendations(self) -> pd.DataFrame:
        """After `ope`: each dataset's policies from best to worst, each with a `status`."""
        return self.sections[recommendation.SECTION_NAME].data

    @property
    def analysis_failures(self) -> Sequence[str]:
        """The error message of each failed stage of `diagnose` or `ope`."""
        failures = (failure for section in self.sections.values() for failure in section.failures)
        return list(dict.fromkeys(failures))

    def __repr__(self) -> str:
        return "\n".join(
            [*self.conclusion, f"Report: {self.output_directory}/{writer.HTML_FILENAME}"]
        )

    def _repr_html_(self) -> str:
        """Display the page in an iframe, which isolates its CSS from the notebook's."""
        style = "width: 100%; height: 40rem; border: 0; background: white"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.page_html)}"></iframe>'


@validate_arguments
def report(
    source: Any,
    out: str | Path | None = None,
    *,
    sweep: str | None = None,
    all_sweeps: bool = False,
    reps: Annotated[int, Field(ge=100, le=1_000_000)] = bootstrap.DEFAULT_REPS,
    expert_score: Positive | None = None,
    decimal: Literal[".", ","] | None = None,
) -> Report:
    """Write the HTML page, tables and figures for sweeps (finished or not) and score tables.

    Args:
        source: A store, a score table (CSV, Excel, Parquet or DataFrame), or a list of those.
        out: The output directory. For a single sweep, the default is `reports/NAME` in its store.
        sweep: The name of the sweep to read from each store.
        all_sweeps: Whether to read every sweep of each store.
        reps: The number of bootstrap replications.
        expert_score: An expert policy's score in the score tables, such as 1 or 100. Their scores
            are rescaled so that it becomes 100.
        decimal: The decimal separator of the score tables, if it cannot be inferred.

    Returns:
        The report, with its tables as DataFrames and its figures as matplotlib figures.

    Raises:
        InputError: A source is missing, corrupt or ambiguous, or an argument is invalid.
        StorageError: A store or `out` could not be read or written after retries.
    """
    content = build_report(
        SECTION_BUILDERS,
        source,
        out,
        sweep=sweep,
        all_sweeps=all_sweeps,
        reps=reps,
        expert_score=expert_score,
        decimal=decimal,
    )
    return Report(**vars(content))
