"""Importing external results: matching their datasets, and putting their scores on one scale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from offsweep.core.errors import InputError
from offsweep.reporting.inputs import score_scales
from offsweep.reporting.inputs.dataset_matching import match_dataset
from offsweep.reporting.inputs.label_resolution import DatasetVariant
from offsweep.reporting.inputs.references import Normalisation
from offsweep.reporting.inputs.score_tables import read_score_rows


@dataclass(frozen=True)
class ImportedScores:
    rows: pd.DataFrame
    """As from `read_score_rows`, with the report's dataset names and scores on the 0–100 scale."""
    table_scores: pd.Series
    """The table's own scores, before rescaling, without those that are recomputed from returns."""
    normalisations: Sequence[Normalisation]
    notes: Sequence[str]


def read_scores(
    source: Path | pd.DataFrame,
    variants: Mapping[str, DatasetVariant],
    expert_score: float | None,
    decimal: str | None,
) -> ImportedScores:
    """Read and validate a score table. Raises InputError, which names any invalid row.

    `variants` are the sweeps' datasets, with which the table's datasets may be pooled.
    """
    scores = _normalise_scores(read_score_rows(source, decimal), variants, expert_score)
    group_counts = scores.rows.groupby("dataset")["group"].nunique()
    if (scores.rows["group"] == "all").any():
        raise InputError("group is `all`, which is reserved for the overall aggregates; rename it")
    if (group_counts > 1).any():
        raise InputError(
            f"the dataset {group_counts.idxmax()} has {group_counts.max()} values of group, "
            "but each dataset must have one group"
        )
    return scores


def _normalise_scores(
    rows: pd.DataFrame, variants: Mapping[str, DatasetVariant], expert_score: float | None
) -> ImportedScores:
    """Resolve each dataset's name in the report, and put the scores on the 0–100 scale."""
    has_returns, has_scores = rows["return"].notna().all(), rows["score"].notna().all()
    # Where `uses_table_score` is false, the report uses `score_from_return`: the table's `return`
    # normalised by the reference returns.
    rows = rows.assign(score_from_return=np.nan, uses_table_score=False, has_d4rl_reference=False)
    normalisations, notes = [], []
    for name, indices in rows.groupby("dataset", sort=False).groups.items():
        match = match_dataset(name, variants, has_returns)
        rows.loc[indices, ["dataset", "has_d4rl_reference"]] = (
            match.name,
            match.reference_source == "d4rl",
        )
        if match.note:
            notes.append(match.note)
        if match.record:
            rows.loc[indices, "group"] = match.record.group
        if match.reference:
            rows.loc[indices, "score_from_return"] = match.reference.compute_score(
                rows.loc[indices, "return"]
            )
        # Returns on a sweep's dataset are normalised by its references, overriding `score`.
        if has_scores and not (has_returns and match.record and match.reference):
            rows.loc[indices, "uses_table_score"] = True
            normalisations.append(Normalisation(match.name, source="table", reference=None))
        elif match.reference_source:
            normalisation = Normalisation(match.name, match.reference_source, match.reference)
            normalisations.append(normalisation)

    table_score_rows = rows[rows["uses_table_score"]]
    score_scales.check_scale(table_score_rows, expert_score)
    scale = 100 / (expert_score or 100)
    rescaled = rows["score"] * scale
    if "std" in rows:
        rows["std"] *= scale
    rows["score"] = rescaled.where(rows["uses_table_score"], rows["score_from_return"])
    return ImportedScores(rows, table_score_rows["score"], normalisations, notes)


def check_unique_rows(rows: pd.DataFrame, last_key_column: str) -> None:
    """Raise InputError if two rows have the same algorithm, dataset and `last_key_column`."""
    key_columns = ["algorithm", "dataset", last_key_column]
    is_duplicate = rows.duplicated(key_columns)
    if is_duplicate.any():
        duplicate = rows[is_duplicate].iloc[0]
        original = rows[(rows[key_columns] == duplicate[key_columns]).all(axis=1)].iloc[0]
        raise InputError(
            f"{duplicate['table']}: {duplicate['location']} repeats {original['location']} of "
            f"{original['table']}: {duplicate['algorithm']} on {duplicate['dataset']} "
            f"with {last_key_column} {duplicate[last_key_column]}"
        )
