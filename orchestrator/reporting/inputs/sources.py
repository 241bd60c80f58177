"""Opening a report's inputs, and merging the runs of stores and score tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from offsweep.core.errors import InputError, format_suggestion, prefix_errors
from offsweep.data.tabular.file_formats import get_format
from offsweep.reporting.inputs import external_scores, score_scales
from offsweep.reporting.inputs.environments import read_evaluation_identities
from offsweep.reporting.inputs.label_resolution import (
    DatasetVariant,
    reconcile_manifests,
    resolve_dataset_variants,
)
from offsweep.reporting.inputs.references import infer_reference_sources
from offsweep.reporting.inputs.run_roles import IMPORTED_ROLE
from offsweep.reporting.inputs.run_tables import PUBLISHED_COLUMNS, RunTables, read_run_tables
from offsweep.storage.manifest import Manifest
from offsweep.storage.store import Store

ScoreTableSource: TypeAlias = str | Path | pd.DataFrame


def is_score_table(source: ScoreTableSource | Store) -> bool:
    """Return whether `source` is a score table, in memory or as a path, and not a store."""
    if not isinstance(source, str | Path):
        return not isinstance(source, Store)
    path = Path(source)
    return get_format(path) in ("CSV", "workbook", "Parquet") and not path.is_dir()


def open_sweeps(
    sources: Sequence[str | Path | Store], sweep_name: str | None, all_sweeps: bool
) -> list[tuple[Store, Manifest]]:
    """Return the (store, manifest) of each selected sweep in `sources`, which are stores or URIs.

    Unless `all_sweeps` is true, each store contributes one sweep: the one named `sweep_name`, or
    else its only sweep.
    Raises InputError if no store has `sweep_name`, or if the selection is ambiguous.
    """
    if sweep_name and all_sweeps:
        raise InputError("give --sweep or --all, not both")
    stores = [source if isinstance(source, Store) else Store.open(source) for source in sources]
    if sweep_name and not any(sweep_name in store.list_sweeps_or_raise() for store in stores):
        available_names = [name for store in stores for name in store.list_sweeps_or_raise()]
        suggestion = (
            f"; {format_suggestion(sweep_name, available_names)}" if available_names else ""
        )
        raise InputError(f"there is no sweep {sweep_name}{suggestion}")
    sweeps = []
    for store in stores:
        names: Sequence[str | None] = store.list_sweeps_or_raise()
        if not all_sweeps:
            names = [sweep_name if sweep_name in names else None]
        sweeps += [(store, infer_reference_sources(store.read_manifest(name))) for name in names]
    return sweeps


def combine_sweeps(
    sweeps: Sequence[tuple[Store, Manifest]],
) -> tuple[list[tuple[Store, Manifest]], dict[str, DatasetVariant]]:
    """Return the sweeps with unambiguous labels, and their dataset variants by those labels."""
    stores = [store for store, _ in sweeps]
    manifests = [manifest for _, manifest in sweeps]
    committed_attempts = [store.get_committed_attempts() for store in stores]
    evaluation_identities = read_evaluation_identities(sweeps, committed_attempts)
    variants = resolve_dataset_variants(manifests, evaluation_identities)
    if len(sweeps) > 1:
        # When it is compared with other sweeps, a search contributes only its confirmation runs.
        manifests = [_remove_selection_runs(manifest) for manifest in manifests]
        committed_keys = [set(attempts) for attempts in committed_attempts]
        manifests = reconcile_manifests(manifests, variants, committed_keys)
    variants_by_name = {variant.record.name: variant for variant in variants.values()}
    return list(zip(stores, manifests, strict=True)), variants_by_name


def load_runs(
    sweeps: Sequence[tuple[Store, Manifest]],
    score_tables: Sequence[ScoreTableSource],
    expert_score: float | None,
    decimal: str | None,
    variants: Mapping[str, DatasetVariant] | None = None,
) -> RunTables:
    """Read the runs of `sweeps`, and append the rows of `score_tables`.

    `expert_score` and `decimal` are as in `offsweep.report`, and `variants` is from
    `combine_sweeps`. Raises InputError for an invalid table, mixed scales or a duplicate run.
    """
    run_tables = read_run_tables(sweeps)
    if not score_tables:
        return run_tables
    run_frames: list[pd.DataFrame] = []
    published_frames: list[pd.DataFrame] = []
    scores_by_table = {}
    normalisations = list(run_tables.normalisations)
    notes = []
    for index, table in enumerate(score_tables):
        source = Path(table).expanduser() if isinstance(table, str | Path) else table
        table_name = source.name if isinstance(source, Path) else f"table {index + 1}"
        error_prefix = str(source) if isinstance(source, Path) else table_name
        with prefix_errors(error_prefix):
            scores = external_scores.read_scores(source, variants or {}, expert_score, decimal)
        frames = run_frames if "seed" in scores.rows else published_frames
        frames.append(scores.rows.assign(table=table_name))
        scores_by_table[error_prefix] = scores.table_scores
        if frames is run_frames:  # published results are not pooled, so they select no scale
            normalisations += [row._replace(table_name=table_name) for row in scores.normalisations]
        notes += [f"{table_name}: {note}" for note in scores.notes]
    score_scales.check_common_scale(scores_by_table)
    run_tables = replace(run_tables, normalisations=normalisations, notes=notes)
    if published_frames:
        published = pd.concat(published_frames, ignore_index=True)
        published["source"] = published["source"].fillna(published["table"])
        external_scores.check_unique_rows(published, "source")
        run_tables = replace(run_tables, published=published[PUBLISHED_COLUMNS])
    if run_frames:
        imported = pd.concat(run_frames, ignore_index=True)
        run_tables = replace(run_tables, runs=_append_imported_runs(run_tables.runs, imported))
    return run_tables


def _append_imported_runs(runs: pd.DataFrame, imported: pd.DataFrame) -> pd.DataFrame:
    external_scores.check_unique_rows(imported, "seed")
    # An external implementation is a different algorithm, even if it has the same name.
    has_name_conflict = imported["algorithm"].isin(runs["algorithm"])
    imported.loc[has_name_conflict, "algorithm"] += (
        " [" + imported.loc[has_name_conflict, "table"] + "]"
    )
    imported = imported.sort_values(["algorithm", "dataset", "seed"]).assign(
        run="",
        status="done",
        reason="",
        role=IMPORTED_ROLE,
        entry=imported["algorithm"],
        below_clone=pd.array([None] * len(imported), "boolean"),
    )
    all_runs = pd.concat([runs, imported] if len(runs) else [imported], ignore_index=True)
    return all_runs.reindex(columns=runs.columns)


def _remove_selection_runs(manifest: Manifest) -> Manifest:
    result_runs = [run for run in manifest.runs if not run.is_selection]
    return manifest.model_copy(update={"runs": result_runs})
