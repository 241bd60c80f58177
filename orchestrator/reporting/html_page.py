"""The report as one self-contained HTML page."""

import base64
import re
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
from markupsafe import Markup, escape

from offsweep.reporting import results_table, summary_text, table_formats
from offsweep.reporting.figures.rendering import RenderedFigure
from offsweep.reporting.inputs.run_tables import RunTables
from offsweep.reporting.section import ReportSection
from offsweep.reporting.tables import BELOW_BC_SYMBOL, ReportTable
from offsweep.spec.loader import dump_yaml
from offsweep.storage.manifest import Manifest

PAGE_WIDTH = 110  # characters in a table

RESULTS_METHOD = (
    "The final policies’ mean ± standard deviation over seeds, with the best mean in bold. Unless "
    "a row says otherwise, these are normalised scores: 0 for a random policy, 100 for an expert."
)
SCORES_METHOD = (
    "IQM is the interquartile mean. Brackets are 95% confidence intervals from {:,} stratified "
    "bootstrap replications. With few seeds they are too narrow to use as a significance test."
)
PAIRS_METHOD = (
    "Verdicts are from two-sided permutation tests of the difference in IQM, at the 5% level, with "
    "Holm’s correction. “Cannot tell” means that the difference is not significant, not that the "
    "algorithms are equal."
)
DATASETS_METHOD = (
    f"Mean ± standard deviation over seeds. {BELOW_BC_SYMBOL} marks policies with a lower return "
    "than the behaviour cloning (BC) policy."
)
REFERENCES_METHOD = (
    "The returns that are normalised to 0 and 100. If the source is a score table, its scores are "
    "used as given."
)


class _PageSection(NamedTuple):
    name: str
    heading: str
    method: str
    lines: Sequence[str]
    tables: Sequence[ReportTable]
    figures: Sequence[RenderedFigure]


def render_page(
    *,
    title: str,
    conclusion: Sequence[str],
    notes: Sequence[str],
    sections: Sequence[ReportSection],
    tables: Sequence[ReportTable],
    figures: Sequence[RenderedFigure],
    run_tables: RunTables,
    manifests: Sequence[Manifest],
    reps: int,
) -> str:
    """Render the report.html template, with the figures embedded as base64 PNG."""
    page_sections = [
        _PageSection(
            section.name,
            section.heading,
            section.method,
            [line for line in section.lines if line not in conclusion],
            [table for table in tables if table.section == section.name],
            [figure for figure in figures if figure.section == section.name],
        )
        for section in _order_sections(sections, reps)
    ]
    page_sections = [item for item in page_sections if item.lines or item.tables or item.figures]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "yaml": dump_yaml,
        "prose": _format_prose,
        "typeset": table_formats.format_html_cell,
        "blocks": lambda table: table_formats.split_into_blocks(
            table.text, table.layout, PAGE_WIDTH
        ),
    }
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    runs = run_tables.runs
    return environment.from_string(template).render(
        title=title,
        conclusion=conclusion,
        notes=notes,
        sections=sections,
        page_sections=page_sections,
        results_name=results_table.SECTION_NAME,
        problems=summary_text.describe_unsuccessful_runs(runs),
        below_bc_symbol=BELOW_BC_SYMBOL,
        below_bc_runs=runs[runs["below_clone"].fillna(False)].to_dict("records"),
        manifests=manifests,
        machines=run_tables.machines,
    )


def _format_prose(text: str) -> Markup:
    """Escape `text`, and set what it has between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _order_sections(sections: Sequence[ReportSection], reps: int) -> list[ReportSection]:
    """Return the features' `sections` among the standard ones, in the order of the page."""
    return [
        ReportSection(name=results_table.SECTION_NAME, heading="Results", method=RESULTS_METHOD),
        *(section for section in sections if section.conclusion),
        ReportSection(name="scores", heading="Scores", method=SCORES_METHOD.format(reps)),
        ReportSection(name="pairs", heading="Pairwise comparisons", method=PAIRS_METHOD),
        ReportSection(name="settings", heading="Hyperparameter sensitivity"),
        *(section for section in sections if not section.conclusion),
        ReportSection(name="curves", heading="Learning curves"),
        ReportSection(name="datasets", heading="Results by dataset", method=DATASETS_METHOD),
        ReportSection(name="references", heading="Reference returns", method=REFERENCES_METHOD),
    ]
