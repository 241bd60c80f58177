"""A hyperparameter search: its selection rounds, then its confirmation runs."""

from collections.abc import Sequence
from itertools import count, islice

import pandas as pd

from offsweep.core.errors import InputError, RunError
from offsweep.execution.executor import Executor
from offsweep.planning.dataset_nodes import PlannedDataset
from offsweep.planning.planner import Plan, Planner
from offsweep.planning.stage_node import hash_json
from offsweep.policy_evaluation.planner import SelectionEstimator
from offsweep.policy_evaluation.reliability import FQE_OUT_OF_RANGE
from offsweep.policy_evaluation.results import ESTIMATOR_TITLES, OPEResults, load_ope_results
from offsweep.policy_evaluation.workflow import run_ope
from offsweep.reporting.inputs.references import find_minari_scale_datasets, list_normalisations
from offsweep.reporting.inputs.run_tables import read_run_tables
from offsweep.reporting.summary_text import describe_unsuccessful_runs
from offsweep.spec.grid import Configuration
from offsweep.storage.manifest import Manifest, SearchRecord
from offsweep.storage.store import Store
from offsweep.tuning.best_spec import SpecTemplate, build_winning_spec
from offsweep.tuning.search_space import SearchSpace, SelectionMethod
from offsweep.tuning.selection import build_confirmation_configurations, select_winners

FIRST_CONFIRMATION_SEED = 1000  # above the seeds 0 to N − 1 that a later sweep is likely to use
MAX_LISTED_PROBLEMS = 20


def run_search(
    space: SearchSpace,
    datasets: Sequence[PlannedDataset],
    method: SelectionMethod,
    template: SpecTemplate,
    executor: Executor,
    initial_plan: Plan,
) -> None:
    """Run the selection rounds, record the winner in the manifest, and run the confirmation.

    `method` ranks the candidates: the simulator, or an estimator of `ope`.
    """
    store = executor.store
    # `tune` removed the source (a file or in-memory data) from the stage node of each of `datasets`
    # before pickling them. Restore it from the initial plan's stage nodes. In a Ray job those have
    # no source either, and the datasets are read from the store.
    datasets_with_nodes = zip(datasets, initial_plan.inputs.dataset_nodes, strict=True)
    datasets = [dataset.with_node(node) for dataset, node in datasets_with_nodes]
    planner = Planner(space.spec, store, initial_plan.manifest.name, datasets)

    def run_selection_round(configurations: Sequence[Configuration]) -> pd.DataFrame:
        labels = dict.fromkeys(configuration.label for configuration in configurations)
        executor.console.print(f"Selecting among {', '.join(labels)}")
        planner.add_runs(configurations, space.spec.seeds, "selection")
        plan = planner.build_plan()
        executor.run_plan(plan, always_record_manifest=False)
        runs = read_run_tables([(store, plan.manifest)]).runs
        if method != "simulator":
            run_ope(space.options.fqe, executor, plan, method)
            ope_results = load_ope_results(store, plan.manifest)
            runs = _replace_returns_with_estimates(runs, ope_results, method)
        if problems := describe_unsuccessful_runs(runs[runs["status"] != "diverged"]):
            problem_lines = "\n".join(problems[:MAX_LISTED_PROBLEMS])
            raise RunError(
                "cannot select a winner because some selection runs failed or are missing; "
                "repeat the `tune` command, which retries only their unfinished stages:\n"
                f"{problem_lines}"
            )
        return runs

    selections = select_winners(space, run_selection_round)
    winner, *competitors = build_confirmation_configurations(space, selections)
    selection_runs = planner.build_plan().manifest.runs
    # A run's last stage is its evaluation or, without an environment, its policy's training.
    last_stage_keys = sorted({[*run.stages.values()][-1] for run in selection_runs})
    confirmation_settings = [
        {
            dataset: algorithm.model_dump(mode="json")
            for dataset, algorithm in configuration.algorithms_by_dataset.items()
        }
        for configuration in (winner, *competitors)
    ]
    # Repeating the same search gives the same id, and so reuses its confirmation seeds.
    search_id = hash_json(
        [last_stage_keys, confirmation_settings, space.options.confirmation_seeds, len(selections)]
    )
    seeds = _get_confirmation_seeds(store, search_id, space)

    per_dataset = len(selections) > 1
    episodes_per_run = space.spec.evaluation.episodes
    confirmation_run_count = len(seeds) * len(winner.algorithms_by_dataset) * (1 + len(competitors))
    search = SearchRecord(
        id=search_id,
        winner=winner.label,
        rivals=[competitor.label for competitor in competitors],
        per_dataset=per_dataset,
        choices=[
            SearchRecord.format_choice(
                space.get_label(selection.winner),
                selection.candidate_count,
                group[0] if per_dataset else None,
            )
            for group, selection in selections.items()
        ],
        selection_episodes=episodes_per_run * len(last_stage_keys) if method == "simulator" else 0,
        confirmation_episodes=episodes_per_run * confirmation_run_count,
        winning_spec=build_winning_spec(template, space, selections, seeds),
        spec_directories=template.spec_directories,
        by_fqe=method == "fqe",
        by_model_rollout=method == "model_rollout",
    )
    executor.console.print(f"Confirming {search.winner} against {' and '.join(search.rivals)}")
    planner.add_runs([winner, *competitors], seeds, "confirmation")
    confirmation_plan = planner.build_plan(search)
    executor.run_plan(confirmation_plan)
    if method != "simulator":
        run_ope(space.options.fqe, executor, confirmation_plan, method)


def _replace_returns_with_estimates(
    runs: pd.DataFrame, ope_results: OPEResults | None, estimator: SelectionEstimator
) -> pd.DataFrame:
    """Replace each run's return with its estimate.

    A run without a usable estimate counts as diverged, and so ranks last. `model_rollout` uses only
    accepted estimates. FQE also uses rejected ones, if they are in the range of possible returns.
    """
    assert ope_results
    if ope_results.failures:
        raise RunError(
            "off-policy evaluation failed; repeat the `tune` command to retry its failed stages: "
            f"{ope_results.failures[0]}"
        )
    # `raw` is the estimate, `doubt` its rejection reason, and `value` the estimate if accepted.
    estimates = ope_results.estimates.set_index("run")
    if estimator == "fqe":
        estimates_by_run = estimates["raw"].where(estimates["doubt"] != FQE_OUT_OF_RANGE)
    else:
        estimates_by_run = estimates["value"]
        for dataset, rows in estimates.groupby("dataset"):
            if rows["value"].isna().all():
                raise RunError(
                    f"cannot select a winner, since model_rollout rejected every estimate on "
                    f"{dataset}: {rows['doubt'].iloc[0]}; `offsweep report` has the details"
                )
    returns = runs["run"].map(estimates_by_run).astype(float)
    has_diverged = returns.isna() & (runs["status"] == "done")
    status = runs["status"].mask(has_diverged, "diverged")
    return runs.assign(**{"return": returns}, score=float("nan"), status=status)


def _get_confirmation_seeds(store: Store, search_id: str, space: SearchSpace) -> list[int]:
    """Return the seeds recorded for `search_id`, or else seeds that no stored sweep has used."""
    used_seeds = set(space.spec.seeds)
    for manifest in store.iter_manifests():
        if manifest.search and manifest.search.id == search_id:
            return sorted({run.seed for run in manifest.runs if run.role == "confirmation"})
        used_seeds |= {run.seed for run in manifest.runs}
    unused_seeds = (seed for seed in count(FIRST_CONFIRMATION_SEED) if seed not in used_seeds)
    return list(islice(unused_seeds, space.options.confirmation_seeds))


def resolve_selection_method(space: SearchSpace, manifest: Manifest) -> SelectionMethod:
    """Return `tune.by` or its default.

    Raises InputError if that method cannot score a dataset, or cannot pool the datasets' scores.
    """
    has_environment = any(dataset.environment for dataset in manifest.datasets)
    method = space.options.by or ("simulator" if has_environment else "fqe")
    pools_datasets = len(space.dataset_groups[0]) > 1
    if method != "simulator":
        if pools_datasets:
            raise InputError(
                f"{ESTIMATOR_TITLES[method]} estimates of several datasets cannot be pooled; set "
                "tune.per_dataset: true"
            )
        return method
    for dataset in manifest.datasets:
        if not dataset.environment:
            raise InputError(
                f"{dataset.name} has no environment, so there is no score to tune by; "
                "set its env, or tune.by: fqe or model_rollout"
            )
        if not dataset.reference and pools_datasets:
            raise InputError(
                f"{dataset.name} has no reference returns, so it cannot be pooled with other "
                "datasets; set its reference, or tune.per_dataset: true"
            )
    minari_datasets = find_minari_scale_datasets(list_normalisations(manifest.datasets))
    if minari_datasets and pools_datasets:
        raise InputError(
            f"{minari_datasets[0]} is scored on Minari's scale, so it cannot be pooled with "
            "datasets on D4RL's; set its reference, or tune.per_dataset: true"
        )
    return "simulator"
