"""Reading the results of `ope`: one row per run and estimator, and the lines that explain them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import pandas as pd

from offsweep.core.names import join_names
from offsweep.policy_evaluation import reliability
from offsweep.policy_evaluation.facts import RunFacts
from offsweep.policy_evaluation.records import OPERecord
from offsweep.policy_evaluation.reliability import WEIGHT_KINDS, YES
from offsweep.policy_evaluation.rollout_reliability import INTERVAL_STANDARD_ERRORS, list_hazards
from offsweep.reporting.analysis_results import (
    AnalysisResults,
    format_line_counts,
)
from offsweep.reporting.inputs.environments import read_evaluation_identities
from offsweep.reporting.inputs.run_roles import drop_selection_runs
from offsweep.reporting.inputs.run_tables import read_run_tables
from offsweep.storage.manifest import Manifest, Run
from offsweep.storage.store import Store

ESTIMATOR_TITLES = {
    "fqe": "FQE",
    "is": "IS",
    "snis": "SN-IS",
    "pdis": "PD-IS",
    "snpdis": "SN-PD-IS",
    "dr": "DR",
    "least_gain": "Improvement bound",
    "model_rollout": "Model rollout",
}
# Of these output columns, `raw` is the estimate, `error` its standard error, `truth` the value in
# the simulator, `logged_value` the behaviour policy's value, `stray` the relative MSE between the
# policy's and the dataset's actions, and `doubt` the rejection reason.
FLOAT_COLUMNS = ["value", "raw", "error", "ess", "truth", "truth_error", "logged_value", "stray"]
# Only `model_rollout` has these, and `hazards`, which says why the policy is unsafe.
ROLLOUT_FLOAT_COLUMNS = ["low", "high", "outside_fraction"]
COLUMNS = [
    *("run", "algorithm", "dataset", "seed", "role", "estimator"),
    *FLOAT_COLUMNS,
    *("doubt", "verdict"),
    *ROLLOUT_FLOAT_COLUMNS,
    "hazards",
]

DATA_COLLECTION_ADVICE = (
    "To enable importance sampling, collect data with Gaussian noise on the behaviour policy's "
    "actions, such as a standard deviation of 0.1 on actions scaled to [−1, 1], and record each "
    "action's log-density in a log_prob column. In a simulator, "
    "`offsweep data collect --noise 0.1` does both."
)


@dataclass(frozen=True)
class OPEResults:
    estimates: pd.DataFrame
    """One row per run and estimator. `value` is `raw`, or NaN if `doubt` has a rejection reason."""
    lines: Sequence[str]
    """The section's paragraphs."""
    failures: Sequence[str]
    """The error message of each stage that failed."""


def load_ope_results(store: Store, manifest: Manifest) -> OPEResults | None:
    """Read the results of the sweep's latest `ope` command, or None if there was none.

    Runs that are no longer in `manifest` are omitted.
    """
    record = store.read_latest_record(manifest.name, OPERecord)
    if not record:
        return None
    run_records = record.valuations  # by run id
    runs = [run for run in manifest.runs if run.id in run_records]
    stage_keys = [key for run in runs for key in run_records[run.id].stages.values()]
    stage_results = AnalysisResults(store, stage_keys)
    [evaluation_identities] = read_evaluation_identities(
        [(store, manifest)], [store.get_committed_attempts()]
    )

    simulated_returns = read_run_tables([(store, manifest)]).runs.set_index("run")["return"]

    rows: list[dict[str, Any]] = []
    skip_reasons_per_run = []
    facts_by_dataset: dict[str, RunFacts] = {}
    for run in runs:
        run_record = run_records[run.id]
        stage_facts, missing_reasons = stage_results.get_metadata(
            run_record.stages, evaluation_identities.get(run.dataset)
        )
        facts = cast(RunFacts, run_record.known | stage_facts)
        if "fqe" in run_record.stages:
            rows += _build_estimate_rows(run, facts)
        if "rollout" in run_record.stages:
            rows.append(_build_rollout_row(run, facts, simulated_returns[run.id]))
        if not run.is_selection:
            skip_reasons_per_run.append("\n".join([*run_record.left_out, *missing_reasons]))
            facts_by_dataset.setdefault(run.dataset, {}).update(facts)
    dtypes = dict.fromkeys([*FLOAT_COLUMNS, *ROLLOUT_FLOAT_COLUMNS], float)
    estimates = pd.DataFrame(rows, columns=COLUMNS).astype(dtypes)

    lines = [
        f"Values are discounted returns (γ = {record.settings['gamma']}), so they cannot be "
        "compared with the returns and scores of a sweep. Only model rollouts are undiscounted.",
        "FQE has no standard error, and can overestimate policies that were trained to maximise "
        "a critic.",
    ]
    reported_estimates = drop_selection_runs(estimates)
    for dataset, facts in facts_by_dataset.items():
        dataset_rows = reported_estimates[reported_estimates["dataset"] == dataset]
        lines += _describe_dataset(dataset, facts, dataset_rows)
    if any(map(reliability.get_dataset_rejection_reason, facts_by_dataset.values())):
        lines.append(DATA_COLLECTION_ADVICE)
    run_count = sum(not run.is_selection for run in manifest.runs)
    evaluated_count = sum(not run.is_selection for run in runs)
    if unevaluated_count := run_count - evaluated_count:
        lines.append(
            f"{unevaluated_count:,} of {run_count:,} runs had no policy to evaluate; "
            "when more have finished, run ope again."
        )
    lines += format_line_counts(skip_reasons_per_run, "run(s)")
    return OPEResults(estimates, lines, list(stage_results.failures.values()))


def _build_estimate_rows(run: Run, facts: RunFacts) -> Iterator[dict[str, Any]]:
    """Yield one row of `COLUMNS` per estimator, except for `model_rollout`."""
    untyped_facts: Mapping[str, Any] = facts  # a TypedDict does not allow computed keys
    estimators = ["fqe"] if run.is_selection else ["fqe", *WEIGHT_KINDS]
    for estimator in estimators:
        estimate = untyped_facts.get(estimator)
        if estimator == "fqe":
            true_value, true_value_error = facts.get("truth"), facts.get("truth_error")
        elif estimator == "least_gain":  # the lower of the in-sample and held-out bounds
            true_value, true_value_error = None, None
            if estimate is not None:
                estimate = min(estimate, facts.get("held_out_gain", estimate))
        else:
            true_value, true_value_error = facts.get("noisy_truth"), facts.get("noisy_truth_error")
        rejection_reason = reliability.get_rejection_reason(estimator, facts)
        weight_kind = WEIGHT_KINDS.get(estimator)
        yield {
            **_get_common_fields(run, facts),
            "estimator": estimator,
            "value": None if rejection_reason else estimate,
            "raw": estimate,
            "error": None if rejection_reason else untyped_facts.get(f"{estimator}_error"),
            "ess": untyped_facts.get(f"{weight_kind}_ess") if weight_kind else None,
            "truth": true_value,
            "truth_error": true_value_error,
            "logged_value": facts.get("logged_value"),
            "doubt": rejection_reason,
        }


def _build_rollout_row(run: Run, facts: RunFacts, simulated_return: float) -> dict[str, Any]:
    """Return the row of `model_rollout`. `simulated_return` is NaN without a simulator."""
    rejection_reason = reliability.get_rejection_reason("model_rollout", facts)
    row = _get_common_fields(run, facts) | {
        "estimator": "model_rollout",
        "raw": facts.get("model_rollout"),
        "truth": simulated_return,
        "logged_value": facts.get("logged_return"),
        "doubt": rejection_reason,
        "outside_fraction": facts.get("outside_fraction"),
        "hazards": "; ".join(list_hazards(facts)),
    }
    if rejection_reason:
        return row
    value, error = facts["model_rollout"], facts["model_rollout_error"]
    margin = INTERVAL_STANDARD_ERRORS * error
    return row | {"value": value, "error": error, "low": value - margin, "high": value + margin}


def _get_common_fields(run: Run, facts: RunFacts) -> dict[str, Any]:
    return {
        "run": run.id,
        "algorithm": run.algorithm,
        "dataset": run.dataset,
        "seed": run.seed,
        "role": run.role,
        "stray": facts.get("stray"),
        "verdict": reliability.decide_verdict(facts),
        "hazards": "",
    }


def _describe_dataset(dataset: str, facts: RunFacts, estimates: pd.DataFrame) -> Iterator[str]:
    """Yield the summary lines of one dataset, whose rows are `estimates`."""
    if "horizon" in facts:
        yield (
            f"{dataset}: the behaviour policy's value is {facts['logged_value']:.4g}, over the "
            f"first {facts['horizon']:,} step(s) of {facts['episodes']:,} episode(s)."
        )
    if "calibration_error" in facts:
        yield (
            f"{dataset}: its undiscounted return over up to {facts['rollout_horizon']:,} step(s) "
            f"is {facts['logged_return']:.4g}. For a BC policy, model rollouts differ from that by "
            f"{facts['calibration_error']:+.3g}."
        )
    if "added_noise" in facts:
        yield (
            f"{dataset}: importance sampling and the improvement bound evaluate each policy with "
            f"Gaussian noise of standard deviation {facts['added_noise']:g} on its actions, scaled "
            "to [−1, 1]. The policies were trained on these episodes, which can bias the "
            "estimates upwards."
        )
    rejected_estimates = estimates[estimates["doubt"] != ""]
    for reason, rows in rejected_estimates.groupby("doubt", sort=False):
        titles = join_names(
            [ESTIMATOR_TITLES[estimator] for estimator in rows["estimator"].unique()]
        )
        yield f"{dataset}: {titles} rejected for {rows['run'].nunique()} run(s): {reason}."
    yield _describe_verdicts(dataset, estimates.drop_duplicates("run"))


def _describe_verdicts(dataset: str, runs: pd.DataFrame) -> str:
    question = (
        f"{dataset}: by importance sampling, is any policy at least as good as the behaviour "
        "policy?"
    )
    passing_runs = runs[runs["verdict"] == YES]
    if passing_runs.empty:
        return f"{question} Cannot tell."
    run_counts = passing_runs.groupby("algorithm", sort=False).size()
    run_list = join_names(
        [f"{count} run(s) of {algorithm}" for algorithm, count in run_counts.items()]
    )
    answer = (
        f"Yes for {run_list}, with {1 - reliability.SIGNIFICANCE_LEVEL:.0%} joint confidence: "
        "each policy's improvement bound is non-negative, also after retraining on half of the "
        "episodes and testing on the other half."
    )
    if len(passing_runs) < len(runs):
        answer += " For the others, cannot tell."
    return f"{question} {answer}"
