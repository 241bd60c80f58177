"""What a store's results say against a policy, for `export` to print and to record."""

from collections.abc import Iterator

from offsweep.diagnosis.report_section import load_diagnosis_results
from offsweep.diagnosis.verdict import NOT_TRUSTED
from offsweep.policy_evaluation import recommendation
from offsweep.policy_evaluation.results import load_ope_results
from offsweep.reporting.inputs.run_tables import read_run_tables
from offsweep.storage.manifest import Manifest, Run
from offsweep.storage.run_status import StoreSnapshot
from offsweep.storage.store import Store

RECOMMENDATION_WARNINGS = {
    recommendation.UNSAFE: "`ope` marks it as unsafe: {reason}.",
    recommendation.CANNOT_TELL: "`ope` cannot estimate its return: {reason}.",
    recommendation.NOT_SHOWN_BETTER: (
        "It is not shown to be better than the behaviour policy: its estimated return is "
        "{low:.4g} to {high:.4g}, against {logged_value:.4g}."
    ),
}


def list_export_warnings(store: Store, manifest: Manifest, run: Run) -> list[str]:
    """Return one sentence for each result against `run`, and one if nothing has evaluated it."""
    warnings = []
    result = read_run_tables([(store, manifest)]).runs.set_index("run").loc[run.id]
    is_simulated = "evaluation" in run.stages and result["status"] == "done"
    if is_simulated and not manifest.get_dataset(run.dataset).incomparable_return_reason:
        dataset_record = StoreSnapshot(store).read_commit_record(run.stages["dataset"])
        dataset_return = dataset_record.facts["mean_return"]
        if result["return"] < dataset_return:
            warnings.append(
                f"Its return in the simulator, {result['return']:.4g}, is below the dataset's, "
                f"{dataset_return:.4g}."
            )
    ope_results = load_ope_results(store, manifest)
    ranking = recommendation.rank_policies(ope_results.estimates) if ope_results else None
    rows = [] if ranking is None else ranking[ranking["run"] == run.id].to_dict("records")
    for row in rows:
        # A simulator's return supersedes an estimate, but not the reasons for `UNSAFE`.
        is_relevant = not is_simulated or row["status"] == recommendation.UNSAFE
        if is_relevant and row["status"] in RECOMMENDATION_WARNINGS:
            warnings.append(RECOMMENDATION_WARNINGS[row["status"]].format_map(row))
    if not (is_simulated or rows):
        warnings.append("It has not been evaluated; run `offsweep ope` before you deploy it.")
    return [*warnings, *_generate_critic_warnings(store, manifest, run)]


def _generate_critic_warnings(store: Store, manifest: Manifest, run: Run) -> Iterator[str]:
    # The diagnosis omits the critics that are not in the manifest's runs.
    results = load_diagnosis_results(store, manifest.model_copy(update={"runs": [run]}))
    if results:
        untrusted_critics = results.critics[results.critics["verdict"] == NOT_TRUSTED]
        for reason in untrusted_critics["reason"].unique():
            yield f"`diagnose` does not trust its critic. {reason}"
