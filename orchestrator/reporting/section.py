"""The interface through which a feature (`tune`, `diagnose`, `ope`) adds a report section."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from offsweep.reporting.figures.rendering import FigureSpec
from offsweep.reporting.tables import ReportTable
from offsweep.storage.directory import StorageDirectory
from offsweep.storage.manifest import Manifest
from offsweep.storage.store import Store


@dataclass(frozen=True)
class SectionContext:
    """The inputs of a section builder."""

    manifests: Sequence[Manifest]
    single_sweep: tuple[Store, Manifest] | None
    """The report's only sweep. None if the report has several sweeps, or any score table."""
    runs: pd.DataFrame
    """One row per run, as in `Report.runs`."""
    output_directory: StorageDirectory
    is_default_directory: bool
    """Whether `output_directory` is `reports/NAME` in the store, because `out` was omitted."""


class SpecListing(NamedTuple):
    """A spec that the HTML page lists as YAML, after the spec of `manifest`."""

    manifest: Manifest
    heading: str
    spec: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ReportSection:
    """A feature's part of a report. The page omits it if it has no lines, tables or figures."""

    name: str
    """The key in `Report.sections`, the HTML id, and the `section` of each table and figure."""
    heading: str
    method: str = ""
    """The paragraph below the heading that says how the results were computed."""
    data: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The results for Python callers."""
    lines: Sequence[str] = ()
    """The paragraphs between `method` and the tables."""
    tables: Sequence[ReportTable] = ()
    figures: Sequence[FigureSpec] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Additional output files, by path relative to the output directory."""
    retained_paths: Sequence[str] = ()
    """Files of the previous report that must not be deleted, although `files` omits them."""
    failures: Sequence[str] = ()
    """The error message of each of the feature's stages that failed."""
    terminal_lines: Sequence[str] = ()
    """Lines that the command line prints after the conclusion, when it prints a whole report."""
    spec_listings: Sequence[SpecListing] = ()
    conclusion: Sequence[str] = ()
    """If not empty, it replaces the report's conclusion.

    The section then comes first, and the report omits the pairwise tests.
    """
    per_dataset: bool = False
    """Whether the sensitivity tables and figures must not pool datasets."""

    def __post_init__(self) -> None:
        section_names = {table.section for table in self.tables} | {
            figure.section for figure in self.figures
        }
        if other_names := sorted(section_names - {self.name}):
            raise ValueError(
                f"section {self.name!r} has tables or figures of {other_names}; "
                "the `section` of each must equal the section's `name`"
            )


SectionBuilder = Callable[[SectionContext], ReportSection]
"""The type of each feature's `build_report_section`."""
