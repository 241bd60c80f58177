"""The text of a report's conclusion and notes."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from offsweep.core.names import join_names
from offsweep.reporting.inputs.run_roles import IMPORTED_ROLE
from offsweep.reporting.statistics.aggregates import OVERALL_GROUP
from offsweep.reporting.styled_text import DisplayNames
from offsweep.storage.manifest import Manifest

NO_ENVIRONMENT_NOTE = "There is no environment, so the policies have no score."
NO_REFERENCE_NOTE = "There are no reference returns, so returns are shown raw, and not aggregated."
PUBLISHED_ONLY_CONCLUSION = "Published results have no per-seed scores, so they are not tested."


def format_conclusion(summary: pd.DataFrame, pairs: pd.DataFrame, names: DisplayNames) -> list[str]:
    """State which algorithm has the highest IQM, and which others it significantly outperforms."""
    iqm_rows = summary[(summary["group"] == OVERALL_GROUP) & (summary["metric"] == "iqm")]
    if iqm_rows.empty:
        return ["No dataset has a score for every algorithm, so the algorithms are not ranked."]
    best_row = iqm_rows.loc[iqm_rows["estimate"].idxmax()]
    best_label, best_iqm = best_row["algorithm"], best_row["estimate"]
    best_algorithm = names.get(best_label, best_label)
    if pairs.empty:
        return [f"{best_algorithm} has an IQM score of {best_iqm:.1f}."]
    sentences = [f"{best_algorithm} has the highest IQM score, {best_iqm:.1f}."]
    best_algorithm_pairs = pairs[pairs["algorithm"] == best_label]
    rivals = best_algorithm_pairs["versus"].map(lambda label: names.get(label, label))
    is_better = best_algorithm_pairs["verdict"] == "better"
    if outperformed := list(rivals[is_better]):
        sentences.append(f"It is better than {join_names(outperformed)}.")
    if inconclusive := list(rivals[~is_better]):
        sentences.append(f"It does not differ significantly from {join_names(inconclusive, 'or')}.")
    return [" ".join(sentences)]


def format_notes(
    manifests: Sequence[Manifest], runs: pd.DataFrame, has_bc: bool, names: DisplayNames
) -> list[str]:
    """Return each caveat once, with the algorithms or datasets that it is about."""
    subjects_by_note: dict[str, dict[str, None]] = defaultdict(dict)
    for manifest in manifests:
        for caveat in manifest.caveats:
            labels = manifest.caveat_algorithms.get(caveat, [])
            subjects_by_note[caveat] |= dict.fromkeys(names.get(label, label) for label in labels)
    for manifest in manifests:
        for dataset in manifest.datasets:
            for note in dataset.notes:
                subjects_by_note[note][dataset.name] = None
            if reason := dataset.incomparable_return_reason:
                note = f"The dataset's own result is not shown, since {reason}."
                subjects_by_note[note][dataset.name] = None
            if not dataset.environment:
                subjects_by_note[NO_ENVIRONMENT_NOTE][dataset.name] = None
    for name in runs.loc[runs["return"].notna() & runs["score"].isna(), "dataset"].unique():
        subjects_by_note[NO_REFERENCE_NOTE][name] = None
    notes = [
        f"{join_names(list(subjects))}: {note}" if subjects else note
        for note, subjects in subjects_by_note.items()
    ]

    def add_run_note(is_affected: pd.Series, template: str) -> None:
        counts = runs.loc[is_affected, "algorithm"].value_counts(sort=False)
        if len(counts):
            parts = [f"{count} from {names.get(label, label)}" for label, count in counts.items()]
            notes.append(f"{template.format(counts.sum())}: {join_names(parts)}.")

    has_diverged, has_score = runs["status"] == "diverged", runs["score"].notna()
    add_run_note(has_diverged & has_score, "{} diverged run(s) count with a score of 0")
    add_run_note(
        has_diverged & ~has_score,
        "{} diverged run(s) have no return; consider them worse than every completed run",
    )
    add_run_note(
        runs["status"].isin(["failed", "missing"]),
        f"{{}} of {len(runs)} runs failed or are missing, and are excluded from all statistics",
    )
    # `below_clone` is whether a run's return is below the BC policy's; null if not compared.
    add_run_note(
        runs["below_clone"].fillna(False).astype(bool),
        f"{{}} of {runs['below_clone'].count()} policies have a lower return than the BC policy",
    )
    if not has_bc and (runs["return"].notna() & (runs["role"] != IMPORTED_ROLE)).any():
        notes.append("`algorithms` has no bc entry, so policies are not compared with a BC policy.")
    return notes


def describe_unsuccessful_runs(runs: pd.DataFrame) -> list[str]:
    """Return one line for each run that diverged, failed or is missing."""
    template = "{algorithm} on {dataset}, seed {seed}: {status}: {reason}"
    unsuccessful_runs = runs[runs["status"] != "done"]
    return [template.format_map(run) for run in unsuccessful_runs.to_dict("records")]


def format_p_value(p: float, prefix: str = "") -> str:
    """Return `< 0.001`, or else `prefix` (such as `= `) followed by `p` to three decimal places."""
    return "< 0.001" if p < 0.001 else f"{prefix}{p:.3f}"
