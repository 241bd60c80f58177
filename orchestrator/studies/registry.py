"""Runs a study by name, and writes its output files."""

import pkgutil
from pathlib import Path
from typing import Annotated

import matplotlib
from pydantic import Field

from offsweep.core.errors import InputError, format_suggestion
from offsweep.core.validation import validate_arguments
from offsweep.reporting import table_formats, writer
from offsweep.reporting.figures.rendering import render_figure
from offsweep.reporting.figures.style import RC_PARAMS
from offsweep.studies.result import Study

# Each is a module of this package that defines `run_study(seed_count)`.
STUDY_NAMES = "coverage", "bandits", "linear", "bounds", "lineworld", "shift"
DEFAULT_SEED_COUNT = 10


@validate_arguments
def study(
    name: str, out: str | Path, *, seeds: Annotated[int, Field(ge=2, le=100)] = DEFAULT_SEED_COUNT
) -> Study:
    """Run a built-in study, and write its figure, table and findings.

    Args:
        name: `coverage`, `bandits`, `linear`, `bounds`, `lineworld` or `shift`.
        out: The output directory, for `{name}.png`, `.pdf`, `.csv`, `.tex` and `.md`. Several
            studies can share one.
        seeds: The number of random seeds, from 2 to 100. Seeds 0 to `seeds` − 1 are used.

    Returns:
        The findings, the summary table, the per-seed results and the figure.

    Raises:
        InputError: If `name` is unknown, `seeds` is out of range, or `out` cannot be used.
    """
    if name not in STUDY_NAMES:
        raise InputError(f"{name} is not a study; {format_suggestion(name, STUDY_NAMES)}")
    output_directory = writer.open_output_directory(out)
    with matplotlib.rc_context(RC_PARAMS):
        run_study = pkgutil.resolve_name(f"{__package__}.{name}:run_study")
        result: Study = run_study(seeds)
        files = {
            f"{name}.{suffix}": render_figure(result.figure, suffix) for suffix in ("png", "pdf")
        }
    text_files = {
        f"{name}.csv": table_formats.to_csv(result.runs),
        f"{name}.tex": table_formats.to_latex(result.table),
        f"{name}.md": "\n\n".join([*result.findings, table_formats.to_markdown(result.table)]),
    }
    files |= {filename: text.encode() for filename, text in text_files.items()}
    writer.add_files(output_directory, files)
    return result
