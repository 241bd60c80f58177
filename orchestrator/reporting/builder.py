"""Building a report's conclusion, tables and figures from stores and score tables."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from offsweep.core.errors import InputError
from offsweep.core.names import join_names
from offsweep.reporting import summary_text, tables, writer
from offsweep.reporting.action_section import build_action_section
from offsweep.reporting.content import ReportContent
from offsweep.reporting.figures.rendering import rank_algorithms, render_report_figures
from offsweep.reporting.figures.style import MAX_ALGORITHMS
from offsweep.reporting.html_page import render_page
from offsweep.reporting.inputs import sources
from offsweep.reporting.inputs.references import find_minari_scale_datasets
from offsweep.reporting.inputs.run_roles import drop_selection_runs
from offsweep.reporting.inputs.training_logs import read_training_metrics
from offsweep.reporting.results_table import tabulate_results
from offsweep.reporting.section import SectionBuilder, SectionContext
from offsweep.reporting.sensitivity import compute_sensitivity_tables
from offsweep.reporting.statistics.aggregates import compare_algorithms, summarise_by_dataset
from offsweep.reporting.statistics.pairwise import compare_pairs
from offsweep.reporting.styled_text import apply_display_names, resolve_display_names
from offsweep.storage.manifest import Manifest


def build_report(
    section_builders: Sequence[SectionBuilder],
    source: Any,
    out: str | Path | None,
    *,
    sweep: str | None,
    all_sweeps: bool,
    reps: int,
    expert_score: float | None,
    decimal: Literal[".", ","] | None,
) -> ReportContent:
    """Build and write a report, with one section from each of `section_builders`.

    The other parameters are those of `offsweep.report`.
    """
    inputs = list(source) if isinstance(source, list | tuple) else [source]
    score_tables = [table for table in inputs if sources.is_score_table(table)]
    stores = [store for store in inputs if not sources.is_score_table(store)]
    sweeps = sources.open_sweeps(stores, sweep, all_sweeps)
    single_sweep = sweeps[0] if len(sweeps) == 1 and not score_tables else None
    sweeps, dataset_variants = (sweeps, {}) if single_sweep else sources.combine_sweeps(sweeps)
    manifests = [manifest for _, manifest in sweeps]
    if out:
        output_directory = writer.open_output_directory(out)
    elif single_sweep:
        store, manifest = single_sweep
        output_directory = store.directory / "reports" / manifest.name
    else:
        raise InputError("give --out: only a report on a single sweep has a default directory")

    run_tables = sources.load_runs(sweeps, score_tables, expert_score, decimal, dataset_variants)
    context = SectionContext(
        manifests, single_sweep, run_tables.runs, output_directory, is_default_directory=not out
    )
    sections = [build_section(context) for build_section in section_builders]
    sections.append(build_action_section(sweeps))
    names = resolve_display_names(manifests)
    leading_sections = [section for section in sections if section.conclusion]
    other_sections = [section for section in sections if not section.conclusion]

    result_runs = drop_selection_runs(run_tables.runs)
    minari_datasets = find_minari_scale_datasets(run_tables.normalisations)
    comparison = compare_algorithms(result_runs, reps, minari_datasets)
    pairs, pairwise_notes = compare_pairs(comparison.common_runs, reps)
    if leading_sections:
        # The pairwise tests are omitted. They could contradict `tune`'s own hypothesis test, and a
        # recommendation leads only if there are no scores to test.
        conclusion = [line for section in leading_sections for line in section.conclusion]
        pairs = pairs[:0]  # no rows, but the same columns
        pairwise_notes = []
    elif result_runs.empty and len(run_tables.published):
        conclusion = [summary_text.PUBLISHED_ONLY_CONCLUSION]
    else:
        conclusion = summary_text.format_conclusion(comparison.summary, pairs, names)
    notes = summary_text.format_notes(manifests, result_runs, bool(run_tables.bc_algorithms), names)
    notes += [*run_tables.notes, *comparison.notes, *pairwise_notes]

    dataset_summary = summarise_by_dataset(result_runs)
    per_dataset = any(section.per_dataset for section in sections)
    sensitivity_tables = list(compute_sensitivity_tables(run_tables, per_dataset))
    report_tables = [
        *(table for section in leading_sections for table in section.tables),
        *tables.tabulate_aggregates(comparison.summary),
        *tables.tabulate_pairs(pairs),
        *tables.tabulate_datasets(dataset_summary),
        *tables.tabulate_references(run_tables.normalisations),
        *map(tables.tabulate_sensitivity, sensitivity_tables),
        *(table for section in other_sections for table in section.tables),
    ]
    pooled_datasets = set(comparison.common_runs["dataset"])
    report_tables = [
        *tabulate_results(run_tables, dataset_summary, pooled_datasets, names),
        *(replace(table, text=apply_display_names(table.text, names)) for table in report_tables),
    ]
    plotted_algorithms = set(rank_algorithms(run_tables.runs)[:MAX_ALGORITHMS])
    training_metrics = read_training_metrics(sweeps, plotted_algorithms)
    section_figures = [figure for section in sections for figure in section.figures]
    figures = render_report_figures(
        run_tables, training_metrics, names, comparison, pairs, sensitivity_tables, section_figures
    )
    figures_by_filename = writer.assign_filenames(figures)

    input_paths = [
        Path(table).expanduser() for table in score_tables if isinstance(table, str | Path)
    ]
    page_html = render_page(
        title=_format_title(manifests, input_paths),
        conclusion=conclusion,
        notes=notes,
        sections=sections,
        tables=report_tables,
        figures=list(figures_by_filename.values()),
        run_tables=run_tables,
        manifests=manifests,
        reps=reps,
    )
    content = ReportContent(
        output_directory=output_directory.uri,
        conclusion=conclusion,
        notes=notes,
        runs=run_tables.runs,
        summary=comparison.summary,
        profiles=comparison.profiles,
        pairs=pairs,
        datasets=dataset_summary,
        curves=run_tables.learning_curves,
        sections={section.name: section for section in sections},
        tables=report_tables,
        figures={name: rendered.figure for name, rendered in figures_by_filename.items()},
        page_html=page_html,
    )
    writer.write_report(output_directory, content, figures_by_filename, input_paths)
    return content


def _format_title(manifests: Sequence[Manifest], input_paths: Sequence[Path]) -> str:
    sweep_names = dict.fromkeys(manifest.name for manifest in manifests)
    filenames = [path.name for path in input_paths]
    return join_names([*sweep_names, *filenames] or ["Scores"])
