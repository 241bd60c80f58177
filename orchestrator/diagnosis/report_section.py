"""The report section of `diagnose`: its DataFrame, summary lines and tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from offsweep.algorithms.bootstrapping import estimate_converged_fraction
from offsweep.diagnosis.figures import list_figures
from offsweep.diagnosis.records import CriticRecord, DiagnosisRecord
from offsweep.diagnosis.verdict import (
    CriticMeasurements,
    Verdict,
    compute_noise_ceiling,
    decide_verdict,
)
from offsweep.reporting.analysis_results import (
    AnalysisResults,
    create_number_formatter,
    format_line_counts,
)
from offsweep.reporting.inputs.environments import read_evaluation_identities
from offsweep.reporting.section import ReportSection, SectionContext
from offsweep.reporting.tables import ReportTable
from offsweep.storage.manifest import Manifest
from offsweep.storage.stage_metadata import StageIdentity
from offsweep.storage.store import Store

SECTION_NAME = "critics"
HEADING = "Can the critics’ action gradients be trusted?"
METHOD = (
    "Values are means over seeds, with normalised states and actions scaled to [−1, 1]. "
    "The action ablation retrains a critic with and without its action input (state-only), and "
    "measures TD errors on every fifth episode, which is held out. "
    "ΔQ and ΔG are the differences in Q and in the simulated discounted return between the "
    "actions a + δ and a − δ. The noise ceiling is the correlation that a perfect critic would "
    "reach."
)
# The report adds a note if Q is estimated to be below this fraction of its converged value.
MIN_CONVERGED_FRACTION = 0.7
# docs/diagnosis.md defines each of these output columns. `left_out` lists a critic's skipped
# measurements, one per line.
MEASUREMENT_COLUMNS = [
    *("action_slope", "state_slope", "lipschitz"),
    *("twin_agreement", "seed_agreement", "refit_agreement"),
    *("noise", "seeing_error", "blind_error", "blind_ratio_low", "blind_ratio_high"),
    *("mean_q", "logged_return", "converged"),
    *("truth_correlation", "truth_low", "truth_high", "repeatability", "repeatability_low"),
    *("predicted_change", "true_change", "change_noise"),
]
COLUMNS = ["critic", "dataset", "seed", "beta", *Verdict._fields, *MEASUREMENT_COLUMNS, "left_out"]


class TableLayout(NamedTuple):
    name: str
    """Determines the table's file names."""
    title: str
    columns: Sequence[tuple[str, str, str]]
    """The DataFrame column, displayed heading and format specification of each column."""


MEASUREMENT_TABLES = [
    TableLayout(
        name="critics gradients",
        title="Gradient norms, and the cosine similarity of ∇ₐQ with other critics'",
        columns=[
            ("action_slope", "‖∇ₐQ‖", ".3g"),
            ("state_slope", "‖∇ₛQ‖", ".3g"),
            ("lipschitz", "Lipschitz lower bound", ".3g"),
            ("twin_agreement", "Cosine: second critic", ".2f"),
            ("seed_agreement", "Cosine: other seeds", ".2f"),
            ("refit_agreement", "Cosine: retrained", ".2f"),
        ],
    ),
    TableLayout(
        name="critics logs",
        title="Action ablation, and convergence of Q",
        columns=[
            ("noise", "Action noise (% of variance)", ".1%"),
            ("seeing_error", "Held-out TD error", ".3g"),
            ("blind_ratio", "TD error ratio (state-only to full)", ".2f"),
            ("mean_q", "Mean Q", ".3g"),
            ("logged_return", "Mean return-to-go", ".3g"),
            ("converged", "Expected convergence", ".0%"),
        ],
    ),
    TableLayout(
        name="critics truth",
        title="Action perturbations: predicted (ΔQ) and simulated (ΔG) change in return",
        columns=[
            ("truth_correlation", "Rank correlation", ".2f"),
            ("ceiling", "Noise ceiling", ".2f"),
            ("predicted_change", "Median size of ΔQ", ".3g"),
            ("true_change", "Median size of ΔG", ".3g"),
            ("change_noise", "Sampling noise of ΔG", ".3g"),
        ],
    ),
]


@dataclass(frozen=True)
class DiagnosisResults:
    critics: pd.DataFrame
    """One row per critic, with `COLUMNS`."""
    action_rmse: pd.DataFrame
    """One row per run. The column `stray` is its policy's action RMSE."""
    notes: Sequence[str]
    failures: Sequence[str]

    @property
    def lines(self) -> list[str]:
        """One line per distinct verdict, with its reason and advice, and then the notes."""
        counts = Counter(self.critics[list(Verdict._fields)].itertuples(index=False))
        verdict_lines = [
            f"{verdict.capitalize()} ({count} of {len(self.critics)}). {reason} {advice}"
            for (verdict, reason, advice), count in counts.most_common()
        ]
        return [*verdict_lines, *self.notes]


def build_report_section(context: SectionContext) -> ReportSection:
    """Build the section, which is empty except in a report on one sweep after `diagnose`."""
    results = load_diagnosis_results(*context.single_sweep) if context.single_sweep else None
    if not results:
        return ReportSection(name=SECTION_NAME, heading=HEADING, data=pd.DataFrame(columns=COLUMNS))
    critics = results.critics
    return ReportSection(
        name=SECTION_NAME,
        heading=HEADING,
        method=METHOD,
        data=critics,
        lines=results.lines,
        tables=[*_build_critic_tables(critics), *_build_action_rmse_table(results.action_rmse)],
        figures=list(list_figures(SECTION_NAME, critics)),
        files={"critics.parquet": critics.to_parquet(index=False)} if results.lines else {},
        failures=results.failures,
    )


def load_diagnosis_results(store: Store, manifest: Manifest) -> DiagnosisResults | None:
    """Read the results of the sweep's latest `diagnose` command, or None if there was none.

    Critics and runs that are no longer in `manifest` are omitted.
    """
    record = store.read_latest_record(manifest.name, DiagnosisRecord)
    if not record:
        return None
    sweep_keys = {key for run in manifest.runs for key in run.stages.values()}
    critic_records = [critic for critic in record.critics if critic.key in sweep_keys]
    measurement_keys = [key for critic in critic_records for key in critic.stages.values()]
    rmse_keys = record.strays  # run id → the key of the stage that measures its action RMSE
    stage_results = AnalysisResults(store, [*measurement_keys, *rmse_keys.values()])
    [evaluation_identities] = read_evaluation_identities(
        [(store, manifest)], [store.get_committed_attempts()]
    )

    critic_rows = [
        _build_critic_row(critic, stage_results, evaluation_identities.get(critic.dataset))
        for critic in critic_records
    ]
    dtypes = dict.fromkeys(["beta", *MEASUREMENT_COLUMNS], float) | {"seed": int, "left_out": str}
    critics = pd.DataFrame(critic_rows, columns=COLUMNS).astype(dtypes)

    diagnosed_runs = [run for run in manifest.runs if run.id in rmse_keys]
    rmse_rows = []
    for run in diagnosed_runs:
        facts, _ = stage_results.get_metadata({"action RMSE": rmse_keys[run.id]})
        rmse_rows.append((run.algorithm, run.dataset, run.seed, facts.get("stray")))
    action_rmse = pd.DataFrame(rmse_rows, columns=["algorithm", "dataset", "seed", "stray"])
    action_rmse = action_rmse.astype({"stray": float})

    notes = [*record.notes, *format_line_counts(critics["left_out"], "critic(s)")]
    if unconverged_count := int((critics["converged"] < MIN_CONVERGED_FRACTION).sum()):
        notes.append(
            f"{unconverged_count} critic(s) are far from converged (Q is estimated at under "
            f"{MIN_CONVERGED_FRACTION:.0%} of its converged value); more training steps may "
            "change a verdict."
        )
    if len(diagnosed_runs) < sum(not run.is_selection for run in manifest.runs):
        notes.append("When more runs have finished, run diagnose again to include them.")
    return DiagnosisResults(critics, action_rmse, notes, list(stage_results.failures.values()))


def _build_critic_row(
    critic: CriticRecord, stage_results: AnalysisResults, evaluation_identity: StageIdentity | None
) -> dict[str, Any]:
    """Return a row of `COLUMNS`, without results from another environment than the sweep's.

    `evaluation_identity` is the identity of an evaluation stage in the sweep's environment.
    """
    facts, missing_reasons = stage_results.get_metadata(critic.stages, evaluation_identity)
    row = dict.fromkeys(MEASUREMENT_COLUMNS, np.nan) | {"has_log_probs": False} | facts
    skip_reasons = [*critic.left_out, *missing_reasons]
    if facts.get("replays") is False:
        skip_reasons.append(
            "The simulator does not reproduce the dataset's transitions, so its returns may differ "
            "from those of the system that generated the data."
        )
    settings = critic.settings
    if "tau" in settings and settings["gamma"] < 1:
        row["converged"] = estimate_converged_fraction(
            settings["steps"], settings.get("target_every", 1), settings["tau"], settings["gamma"]
        )
    verdict = decide_verdict(cast(CriticMeasurements, row))
    return {
        **row,
        "critic": critic.label,
        "dataset": critic.dataset,
        "seed": critic.seed,
        "beta": settings.get("beta", np.nan),
        "left_out": "\n".join(skip_reasons),
        **verdict._asdict(),
    }


def _build_critic_tables(critics: pd.DataFrame) -> Iterator[ReportTable]:
    """Yield the table of verdicts, and each of `MEASUREMENT_TABLES` that has any value."""
    if critics.empty:
        return
    seed_groups = critics.assign(
        ceiling=critics["repeatability"].map(compute_noise_ceiling).astype(float),
        blind_ratio=critics["blind_error"] / critics["seeing_error"],
    ).groupby(["critic", "dataset"], sort=False)
    index_headings = ["Critic", "Dataset"]

    verdict_counts = seed_groups["verdict"].agg(_format_verdict_counts).rename("Verdicts (seeds)")
    verdict_cells = verdict_counts.rename_axis(index_headings).reset_index()
    yield ReportTable(SECTION_NAME, "critics", "Verdicts", critics, verdict_cells)

    means = seed_groups.mean(numeric_only=True)
    for layout in MEASUREMENT_TABLES:
        data = means[[column for column, _, _ in layout.columns]]
        if data.isna().all(axis=None):
            continue
        cells = {
            heading: data[column].map(create_number_formatter(format_spec))
            for column, heading, format_spec in layout.columns
        }
        text = pd.DataFrame(cells).rename_axis(index_headings).reset_index()
        yield ReportTable(SECTION_NAME, layout.name, layout.title, data.reset_index(), text)


def _build_action_rmse_table(action_rmse: pd.DataFrame) -> Iterator[ReportTable]:
    """Yield the table of mean action RMSEs, unless none was measured."""
    if action_rmse["stray"].isna().all():
        return
    means = action_rmse.groupby(["algorithm", "dataset"], sort=False)["stray"].mean()
    text = means.map(create_number_formatter(".3f")).reset_index()
    text.columns = ["Algorithm", "Dataset", "Action RMSE"]
    title = "Distance of each policy's actions from the dataset's"
    yield ReportTable(SECTION_NAME, "strays", title, action_rmse, text)


def _format_verdict_counts(verdicts: Sequence[str]) -> str:
    return "; ".join(f"{verdict} ({count})" for verdict, count in Counter(verdicts).most_common())
