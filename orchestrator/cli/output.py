"""Terminal output. Text from users is printed verbatim, never parsed as Rich markup."""

import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from offsweep.api.launch import Detached
    from offsweep.api.report import Report
    from offsweep.reporting.tables import ReportTable
    from offsweep.storage.garbage_collection import Cleaned
    from offsweep.storage.run_status import Status

MAX_PRINTED_PROBLEMS = 20
MAX_PRINTED_COLUMNS = 32  # of the results table
REDIRECTED_OUTPUT_WIDTH = 1000  # characters; wide enough that tables do not wrap


def show_table(frame: "pd.DataFrame", title: str | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        show_edge=False,
        collapse_padding=True,
    )
    for name in frame.columns:
        table.add_column(name, overflow="fold")
    for row in frame.to_numpy():
        table.add_row(*row)
    width = None if sys.stdout.isatty() else REDIRECTED_OUTPUT_WIDTH
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def show_report(report: "Report") -> None:
    datasets = report.datasets
    has_only_returns = datasets["mean_score"].isna() & datasets["mean_return"].notna()
    # A dataset with no normalised scores is missing from the "scores" tables, so print its own.
    unscored_datasets = set(datasets.loc[has_only_returns, "dataset"])
    for table in report.tables:
        if table.section == "results" and len(table.text.columns) <= MAX_PRINTED_COLUMNS:
            _show_results_table(table)
        is_unscored = table.section == "datasets" and table.title in unscored_datasets
        if table.section == "scores" or is_unscored:
            print()
            show_table(table.text, table.title)
    problems = report.problems
    omitted_count = len(problems) - MAX_PRINTED_PROBLEMS
    if omitted_count > 0:
        problems[MAX_PRINTED_PROBLEMS:] = [f"… and {omitted_count} more, listed in the report."]
    print("", *report.notes, *problems, "", *report.conclusion, sep="\n")
    for section in report.sections.values():
        for line in section.terminal_lines:
            print(line)
    print(f"Report: {report.output_directory}/report.html")


def _show_results_table(table: "ReportTable") -> None:
    from offsweep.reporting.table_formats import split_into_blocks

    for block in split_into_blocks(
        table.text, table.layout, shutil.get_terminal_size((120, 0)).columns
    ):
        print()
        show_table(block, table.title)
    for footnote in table.layout.footnotes:
        print(footnote)


def show_sections(report: "Report", section_names: Sequence[str]) -> None:
    for section in map(report.sections.__getitem__, section_names):
        for table in section.tables:
            print()
            show_table(table.text, table.title)
        if section.lines:
            print("", *section.lines, sep="\n")
    print(f"Report: {report.output_directory}/report.html")


def show_status(status: "Status") -> None:
    for sweep, sweep_rows in groupby(status.rows, lambda row: row.sweep):
        runs = list(sweep_rows)
        # A run's role is "sweep" or, in `tune`, "selection" or "confirmation".
        has_tune_runs = any(run.role != "sweep" for run in runs)
        _sweep_field, *run_fields = runs[0]._fields
        columns = [name for name in run_fields if has_tune_runs or name != "role"]
        cells = [[str(getattr(run, name)) for name in columns] for run in runs]
        _show_aligned_rows([columns, *cells])
        status_counts = Counter(run.status for run in runs)
        summary = ", ".join(f"{count:,} {name}" for name, count in status_counts.most_common())
        is_running = sweep in status.seconds_left  # only running sweeps have an entry
        if seconds_left := status.seconds_left.get(sweep):
            summary += f"; about {timedelta(seconds=round(seconds_left))} left"
        elif not is_running and status_counts["waiting"]:
            summary += "; it is not running, so repeat its `sweep` or `tune` command to resume it"
        print(f"{sweep}: {summary}.")
        if sweep in status.errors and not is_running:
            print(f"Its last command stopped because {status.errors[sweep]}.")
        print()
    for sweep in sorted(status.errors.keys() - {row.sweep for row in status.rows}):
        print(f"{sweep}: no run is recorded.")
        print(f"Its last command stopped because {status.errors[sweep]}.\n")


def _show_aligned_rows(rows: list[list[str]]) -> None:
    """Print plain lines: unlike a Rich table, they are fast for thousands of rows and suit grep."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def show_detached_job(detached: "Detached") -> None:
    store = shlex.quote(detached.store)
    sweep_option = f"--sweep={shlex.quote(detached.sweep)}"
    print(f"{detached.sweep} is running on the cluster as a Ray job; this machine can disconnect.")
    print(f"  offsweep status {store} {sweep_option}")
    print(f"  offsweep report {store} {sweep_option} --out report")
    print(f"  ray job stop --address {shlex.quote(detached.address)} {detached.job}")


def show_cleanup(result: "Cleaned", is_dry_run: bool) -> None:
    if is_dry_run:
        for path in result.removed:
            print(path)
    verb = "Would remove" if is_dry_run else "Removed"
    print(f"{verb} {len(result.removed):,} file(s), {result.freed_bytes / 2**20:,.1f} MiB.")
    if result.possibly_in_use:
        print(
            f"Skipped {len(result.possibly_in_use):,} file(s) of attempts that may still "
            "be running; see --older-than."
        )
    if result.resume_checkpoints:
        print(
            f"Kept {len(result.resume_checkpoints):,} checkpoint(s), which unfinished "
            "stages will resume from."
        )
    if result.non_redundant_outputs:
        print(
            f"Kept {len(result.non_redundant_outputs):,} file(s) that may be the only "
            f"copy of a result, such as {result.non_redundant_outputs[0]}. Their commit records "
            "are missing, or their attempts are corrupt; if this store is a copy, check that the "
            "copy is complete."
        )
