"""Planning the off-policy evaluation (OPE) stages that `ope` runs on a sweep's policies."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Literal, cast

from pydantic import Field

from offsweep.algorithms.dynamics_settings import DynamicsSettings
from offsweep.algorithms.field_types import (
    BatchSize,
    Count,
    HiddenSizes,
    NonNegative,
    Positive,
    Precision,
)
from offsweep.core.errors import InputError
from offsweep.planning import stage_ids
from offsweep.planning.analysis_planner import NORMALIZER_SETTINGS, AnalysisPlanner
from offsweep.planning.dynamics_planner import (
    NORMALIZATION,
    get_first_trained_runs,
    get_max_default_steps,
    plan_identifiability,
)
from offsweep.policy_evaluation.facts import RunFacts
from offsweep.policy_evaluation.records import OPERecord, RunOPERecord
from offsweep.policy_evaluation.reliability import SIGNIFICANCE_LEVEL, passes_in_sample_test
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.manifest import Run

DEFAULT_GAMMA = 0.99
# The cost of one gradient step of fitted Q evaluation (FQE), for time and memory estimates.
FQE_MATMULS_PER_STEP = 4
FQE_SETTING_NAMES = {"steps", "hidden", "batch_size", "critic_lr", "precision"}
REFERENCE_BC_STEPS = 5000  # or fewer, on a small dataset
REFERENCE_BC_SETTINGS = {
    "hidden": (256, 256),
    "batch_size": 256,
    "actor_lr": 2e-3,
    "lr_schedule": "cosine",
    "clone_loss": "squared",
    "snapshots": 0,
    "compile": False,  # compiling would take longer than it saves
}

SelectionEstimator = Literal["fqe", "model_rollout"]
"""The estimator by which `tune` ranks its selection runs."""


class OPESettings(DynamicsSettings):
    """The settings of `ope`. All runs share them, so that their estimates are comparable."""

    gamma: Annotated[NonNegative, Field(lt=1)] | None = None
    """By default the runs' discount factor if they agree on one below 1, or else DEFAULT_GAMMA."""
    noise: Annotated[Positive, Field(ge=1e-6, le=10)] | None = None
    """The standard deviation of the action noise that importance sampling adds to each policy.
    By default, that of the behaviour policy's noise."""
    steps: Count = 20_000
    """The number of FQE's gradient steps. The settings below are also for FQE's training."""
    hidden: HiddenSizes = (256, 256)
    batch_size: BatchSize = 256
    critic_lr: Positive = 3e-4
    precision: Precision = "fp32"


def plan_ope(
    planner: AnalysisPlanner,
    settings: OPESettings,
    selection_estimator: SelectionEstimator | None = None,
) -> OPERecord:
    """Add to `planner` the OPE stages of each trained policy, and return the record of their keys.

    The held-out test retrains a policy on half of the episodes, and tests it on the other half. It
    is added only if the run's stored importance sampling result satisfies `passes_in_sample_test`.
    The runs that `tune` uses to select hyperparameters are evaluated only by
    `selection_estimator`.
    """
    runs = [run for run in planner.manifest.runs if selection_estimator or not run.is_selection]
    if settings.gamma is None:
        settings = settings.model_copy(update={"gamma": _get_default_gamma(runs)})
    run_counts = Counter(run.dataset for run in runs if not run.is_selection)
    needs_model = {
        run.id: not run.is_selection or selection_estimator == "model_rollout" for run in runs
    }
    first_runs = get_first_trained_runs(planner, [run for run in runs if needs_model[run.id]])
    dataset_stages = {
        dataset: plan_identifiability(planner, run, settings) | _plan_reference_bc(planner, run)
        for dataset, run in first_runs.items()
    }
    run_records = {}
    for run in filter(partial(_is_trained, planner), runs):
        record = RunOPERecord(stages={}, left_out=[])
        if not run.is_selection or selection_estimator == "fqe":
            record = _plan_model_free(planner, run, settings, run_counts[run.dataset])
        if needs_model[run.id]:
            stages = record.stages | _plan_model_rollout(planner, run, dataset_stages[run.dataset])
            record = record.model_copy(update={"stages": stages})
        run_records[run.id] = record
    return OPERecord(
        settings=settings.model_dump(mode="json"),
        valuations=run_records,
        identifiability=dataset_stages,
    )


def _plan_reference_bc(planner: AnalysisPlanner, run: Run) -> dict[str, str]:
    steps = min(REFERENCE_BC_STEPS, get_max_default_steps(planner, run))
    key = planner.add_training_stage(
        stage_ids.REFERENCE_BC,
        REFERENCE_BC_SETTINGS | NORMALIZATION | {"steps": steps},
        {"dataset": run.stages["dataset"]},
        run.dataset,
        seed=0,
        metric_names=["clone_loss"],
        matmuls_per_step=3,
    )
    return {"bc": key}


def _plan_model_rollout(
    planner: AnalysisPlanner, run: Run, dataset_stages: Mapping[str, str]
) -> dict[str, str]:
    parents = {"dataset": run.stages["dataset"], "dynamics": dataset_stages["dynamics"]}
    calibration_key = planner.add_stage(
        stage_ids.ROLLOUT_CALIBRATION,
        NORMALIZATION,
        parents | {"policy": dataset_stages["bc"]},
        run.dataset,
        estimated_seconds=9,
    )
    rollout_key = planner.add_stage(
        stage_ids.MODEL_ROLLOUT,
        NORMALIZATION,
        parents | {"policy": run.policy, "calibration": calibration_key},
        run.title,
        estimated_seconds=3,
    )
    return {
        "identifiability": dataset_stages["identifiability"],
        "calibration": calibration_key,
        "rollout": rollout_key,
    }


def _get_default_gamma(runs: Sequence[Run]) -> float:
    gammas = {run.settings["gamma"] for run in runs if run.settings.get("gamma", 1) < 1}
    return gammas.pop() if len(gammas) == 1 else DEFAULT_GAMMA


def _is_trained(planner: AnalysisPlanner, run: Run) -> bool:
    return all(
        key in planner.done_records for name, key in run.stages.items() if name != "evaluation"
    )


def _plan_model_free(
    planner: AnalysisPlanner, run: Run, settings: OPESettings, dataset_run_count: int
) -> RunOPERecord:
    """Plan FQE and importance sampling for `run`, one of `dataset_run_count` on its dataset."""
    policy_record = planner.done_records[run.policy]
    dataset_record = planner.done_records[run.stages["dataset"]]
    dataset_parent = {"dataset": run.stages["dataset"]}
    parents = dataset_parent | {"policy": run.policy}
    normalizer_settings = {
        name: policy_record.identity["settings"][name] for name in NORMALIZER_SETTINGS
    }
    common_settings = normalizer_settings | {"gamma": settings.gamma}
    settings_with_noise = common_settings | {"noise": settings.noise}

    fqe_settings = common_settings | settings.model_dump(include=FQE_SETTING_NAMES)
    fqe_settings["compile"] = policy_record.identity["settings"]["compile"]
    fqe_key = planner.add_training_stage(
        stage_ids.FQE,
        fqe_settings,
        parents,
        run.title,
        seed=run.seed,
        metric_names=["fqe_loss", "q"],
        matmuls_per_step=FQE_MATMULS_PER_STEP,
    )
    parents_with_fqe = parents | {"fqe": fqe_key}
    # `RunOPERecord.stages` defines the keys of this dict, which are part of the store's format.
    stages = {
        "fqe": fqe_key,
        "fitted": planner.add_stage(
            stage_ids.FQE_VALUE, common_settings, parents_with_fqe, run.title
        ),
    }
    if run.is_selection:
        return RunOPERecord(stages=stages, left_out=[])

    has_log_probs = dataset_record.facts["has_log_probs"]
    dataset_facts = {"has_log_probs": has_log_probs}
    if dataset_record.identity["name"] != "collection":  # not collected by offsweep
        stages["logging"] = planner.add_stage(
            stage_ids.BEHAVIOUR_NOISE, {}, dataset_parent, run.dataset
        )
    elif not has_log_probs:
        # The behaviour policy had no noise: collection records log-probabilities if it adds any.
        dataset_facts["noise"] = 0

    skip_reasons = []
    if has_log_probs:
        # The setting "risk" is the significance level of the improvement bound.
        in_sample_settings = settings_with_noise | {"risk": SIGNIFICANCE_LEVEL}
        in_sample_key = planner.add_stage(
            stage_ids.IMPORTANCE_SAMPLING,
            in_sample_settings,
            parents_with_fqe,
            run.title,
            estimated_seconds=5,
        )
        stages["weighted"] = in_sample_key
        commit_records = planner.store.read_selected_commit_records(
            {in_sample_key}, planner.committed_attempts
        )
        in_sample_record = commit_records.get(in_sample_key)
        try:
            _register_learner_code(planner, run)
            if in_sample_record and passes_in_sample_test(cast(RunFacts, in_sample_record.facts)):
                # Bonferroni correction, since the user will choose the best of a dataset's runs.
                holdout_settings = settings_with_noise | {
                    "risk": SIGNIFICANCE_LEVEL / dataset_run_count
                }
                retrained_key = _plan_holdout_training(planner, policy_record, run.title)
                holdout_parents = dataset_parent | {"policy": retrained_key}
                stages["held out"] = planner.add_stage(
                    stage_ids.HOLDOUT_BOUND, holdout_settings, holdout_parents, run.title
                )
        except InputError as error:
            skip_reasons.append(f"The policy cannot be retrained for the held-out test: {error}.")
    if "evaluation" in run.stages:
        try:
            simulator_settings, environment_import_paths = planner.get_simulator_config(run.dataset)
            stages["truth"] = planner.add_stage(
                stage_ids.TRUE_VALUE,
                settings_with_noise | simulator_settings,
                parents,
                run.title,
                environment_import_paths=environment_import_paths,
            )
        except InputError as error:
            skip_reasons.append(f"The comparison with the simulator was skipped: {error}.")
    return RunOPERecord(stages=stages, known=dataset_facts, left_out=skip_reasons)


def _register_learner_code(planner: AnalysisPlanner, run: Run) -> None:
    """Register the code of the run's training stages, so that a cluster job uploads it.

    Raises InputError if that code has changed since the run was trained.
    """
    for stage_name in run.stages.keys() - {"dataset", "evaluation"}:
        planner.resolve_learner_version(planner.done_records[run.stages[stage_name]])


def _plan_holdout_training(planner: AnalysisPlanner, stage: CommitRecord, run_title: str) -> str:
    """Plan the retraining of `stage` and its ancestors on half of the episodes. Return its key."""
    parents = dict(stage.identity["parents"])
    for role, key in stage.identity["parents"].items():
        if role != "dataset":
            parents[role] = _plan_holdout_training(planner, planner.done_records[key], run_title)
    settings = dict(stage.identity["settings"])
    if "snapshots" in settings:
        settings["snapshots"] = 0  # save no intermediate policies
    title = f"{stage.identity['name']} for {run_title}"
    return planner.add_retraining_stage(stage_ids.HOLDOUT_TRAINING, stage, settings, parents, title)
