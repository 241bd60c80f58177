"""Planning the stages that `diagnose` runs on a sweep's critics and policies.

A seed group is the critics that have the same configuration and dataset, and different seeds.
A critic's peers are the other critics of its seed group.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from offsweep.algorithms.dynamics_settings import DynamicsSettings
from offsweep.algorithms.stages import REWARD_SETTINGS
from offsweep.core.errors import InputError
from offsweep.diagnosis.records import CriticRecord, DiagnosisRecord
from offsweep.planning import stage_ids
from offsweep.planning.analysis_planner import NORMALIZER_SETTINGS, AnalysisPlanner
from offsweep.planning.dynamics_planner import (
    NORMALIZATION,
    get_first_trained_runs,
    plan_identifiability,
)
from offsweep.planning.stage_node import hash_json
from offsweep.reporting.inputs.varying_settings import find_varying_settings
from offsweep.spec.grid import format_label
from offsweep.storage.artifact_names import POLICY_FILENAME
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.manifest import Run

MAX_PEER_SEEDS = 4  # the most peers that one critic's gradients are compared with


def plan_diagnosis(planner: AnalysisPlanner) -> DiagnosisRecord:
    """Add to `planner` the stages that measure each finished critic and policy of its sweep.

    Return the record that lists those stages' keys. The runs that `tune` used to select
    hyperparameters (`is_selection`) are skipped.
    """
    runs = [run for run in planner.manifest.runs if not run.is_selection]
    critics: dict[str, tuple[CommitRecord, Run]] = {}  # stage key → the critic, and its first run
    for run in runs:
        for key in run.stages.values():
            stage = planner.done_records.get(key)
            if stage and _is_critic(stage):
                critics.setdefault(stage.key, (stage, run))
    seed_groups = defaultdict(list)
    for critic, run in critics.values():
        seed_groups[run.dataset, _hash_configuration(planner, critic)].append((critic, run))

    labels = _build_labels([critic for critic, _ in critics.values()])
    critic_records = []
    for seed_group in seed_groups.values():
        critic_records += _plan_seed_group(planner, seed_group, labels)
    action_rmse_keys = {
        run.id: _plan_action_rmse(planner, run)
        for run in runs
        if run.policy in planner.done_records
    }

    notes = []
    if not critic_records:
        notes.append("No critic has finished in this sweep, so there are no verdicts.")
    if incomplete_count := len(runs) - len(action_rmse_keys):
        notes.append(
            f"{incomplete_count:,} of {len(runs):,} runs are unfinished, failed or diverged; "
            "only their finished critics are diagnosed."
        )
    identifiability = {
        dataset: _plan_dynamics_diagnosis(planner, run)
        for dataset, run in get_first_trained_runs(planner, runs).items()
    }
    return DiagnosisRecord(
        critics=critic_records,
        strays=action_rmse_keys,
        notes=notes,
        identifiability=identifiability,
    )


def _plan_dynamics_diagnosis(planner: AnalysisPlanner, run: Run) -> dict[str, str]:
    """Plan the identifiability test on the dataset of `run`, and the simulator's Jacobian."""
    stages = plan_identifiability(planner, run, DynamicsSettings())
    with suppress(InputError):  # the test itself needs no simulator
        simulator_settings, environment_import_paths = planner.get_simulator_config(run.dataset)
        stages["jacobian"] = planner.add_stage(
            stage_ids.JACOBIAN_COMPARISON,
            NORMALIZATION | simulator_settings,
            {"dataset": run.stages["dataset"], "dynamics": stages["dynamics"]},
            run.dataset,
            environment_import_paths=environment_import_paths,
        )
    return stages


def _is_critic(stage: CommitRecord) -> bool:
    """Return whether `stage` has a `gamma` setting and stores a network named `critic`."""
    networks = stage.facts.get("networks", ["critic"])  # older stores do not list the networks
    return "gamma" in stage.identity["settings"] and "critic" in networks


def _get_return_settings(critic: CommitRecord) -> dict[str, Any]:
    """Return the settings that define the discounted return that `critic` estimates."""
    settings = critic.identity["settings"]
    return {name: settings[name] for name in ("gamma", *REWARD_SETTINGS) if name in settings}


def _hash_configuration(planner: AnalysisPlanner, stage: CommitRecord) -> str:
    """Return a hash that is equal for stages that differ only in their seed."""
    # "stage" is the stage id, and "code" is its code version.
    definition = [stage.identity[field] for field in ("stage", "code", "settings")]
    parent_hashes = [
        _hash_configuration(planner, planner.done_records[key])
        for key in stage.identity["parents"].values()
        if key in planner.done_records
    ]
    return hash_json([definition, parent_hashes])


def _plan_seed_group(
    planner: AnalysisPlanner,
    seed_group: Sequence[tuple[CommitRecord, Run]],
    labels: Mapping[str, str],
) -> list[CriticRecord]:
    """Plan the measurements of critics that share a configuration and a dataset."""
    critics = [critic for critic, _ in seed_group]
    critics.sort(key=lambda critic: critic.identity["seed"] or 0)
    lowest_seed_critic = critics[0]
    label = labels[lowest_seed_critic.key]
    settings = lowest_seed_critic.identity["settings"]
    normalizer_settings = {name: settings[name] for name in NORMALIZER_SETTINGS}
    gradient_settings = normalizer_settings | _get_return_settings(lowest_seed_critic)
    _, first_run = seed_group[0]
    group_title = f"{label}, {first_run.dataset}"
    dataset_parent = {"dataset": first_run.stages["dataset"]}
    # The seed group shares one ablation, of its lowest seed, so the call is cached.
    plan_ablation = cache(partial(_plan_action_ablation, planner, lowest_seed_critic, group_title))

    records = []
    for critic, run in seed_group:
        title = f"{group_title}, seed {run.seed}"
        parents = dataset_parent | {"critic": critic.key}
        peer_keys = [peer.key for peer in critics if peer is not critic][:MAX_PEER_SEEDS]
        peer_parents = {f"peer {index}": key for index, key in enumerate(peer_keys)}
        # These measurement names are stored; see `CriticRecord.stages`.
        stages = {
            "logging": planner.add_stage(
                stage_ids.BEHAVIOUR_NOISE, {}, dataset_parent, run.dataset
            ),
            "survey": planner.add_stage(
                stage_ids.GRADIENT_STATISTICS, gradient_settings, parents | peer_parents, title
            ),
        }
        skip_reasons = []
        try:
            retrained_key, stages["held out"] = plan_ablation()
            stages["refit"] = planner.add_stage(
                stage_ids.GRADIENT_AGREEMENT,
                normalizer_settings,
                parents | {"refit": retrained_key},
                title,
            )
        except InputError as error:
            skip_reasons.append(f"The action ablation was skipped: {error}.")
        try:
            probe_key = _plan_simulator_probe(planner, critic, run, title)
            stages["probe"] = probe_key
            stages["truth"] = planner.add_stage(
                stage_ids.PROBE_COMPARISON,
                normalizer_settings,
                parents | {"probe": probe_key},
                title,
            )
        except InputError as error:
            skip_reasons.append(f"The comparison with the simulator was skipped: {error}.")
        records.append(
            CriticRecord(
                key=critic.key,
                label=label,
                dataset=run.dataset,
                seed=run.seed,
                settings=settings,
                stages=stages,
                left_out=skip_reasons,
            )
        )
    return records


def _plan_action_ablation(
    planner: AnalysisPlanner, critic: CommitRecord, title: str
) -> tuple[str, str]:
    """Plan two retrainings of `critic`: `seeing` with the action input, and `blind` without it.

    Return the keys of the `seeing` stage, and of the stage that compares their held-out TD errors.
    Raises InputError if the critic cannot be retrained.
    """
    learner = planner.resolve_learner_version(critic)
    if "td_loss" not in planner.read_metric_names(critic):
        raise InputError(f"the stage {critic.identity['name']!r} logs no td_loss metric")
    parents = critic.identity["parents"]
    settings = dict(critic.identity["settings"])
    settings.pop("snapshots", None)  # the number of intermediate policies to save
    retrained_keys = {
        role: planner.add_retraining_stage(
            stage_ids.REFIT,
            critic,
            settings | {"blind": role == "blind"},
            parents,
            f"{title}, {description}",
        )
        for role, description in (("seeing", "with action"), ("blind", "state-only"))
    }
    comparison_key = planner.add_stage(
        stage_ids.REFIT_ERROR,
        settings | {"learner": learner.stage_id},
        parents | retrained_keys,
        title,
        learner_version=learner,
    )
    return retrained_keys["seeing"], comparison_key


def _plan_simulator_probe(
    planner: AnalysisPlanner, critic: CommitRecord, run: Run, title: str
) -> str:
    """Plan the stage that simulates action perturbations, and return its key.

    Critics that evaluate the same policy share the stage. Raises InputError if there is no
    simulator, or no policy to roll out.
    """
    simulator_settings, environment_import_paths = planner.get_simulator_config(run.dataset)
    # A critic evaluates its own stage's actor or, if there is none, its parent's BC policy.
    policy_keys = [
        key
        for key in (critic.key, *critic.identity["parents"].values())
        if key in planner.done_records and POLICY_FILENAME in planner.done_records[key].files
    ]
    if not policy_keys:
        raise InputError(
            f"neither the stage {critic.identity['name']!r} nor its parents store a policy"
        )
    settings = simulator_settings | _get_return_settings(critic)
    parents = {"dataset": run.stages["dataset"], "policy": policy_keys[0]}
    return planner.add_stage(
        stage_ids.SIMULATOR_PROBE,
        settings,
        parents,
        title,
        environment_import_paths=environment_import_paths,
        estimated_seconds=30,
    )


def _plan_action_rmse(planner: AnalysisPlanner, run: Run) -> str:
    parents = {"dataset": run.stages["dataset"], "policy": run.policy}
    return planner.add_stage(stage_ids.ACTION_RMSE, {}, parents, run.title)


def _build_labels(critics: Sequence[CommitRecord]) -> dict[str, str]:
    """Map each stage key to a label: the stage's name, and its settings that vary."""
    all_settings = [critic.identity["settings"] for critic in critics]
    none_defaults = dict.fromkeys(name for settings in all_settings for name in settings)
    settings_by_stage = defaultdict(list)
    for critic, settings in zip(critics, all_settings, strict=True):
        settings_by_stage[critic.identity["name"]].append(none_defaults | settings)
    varying_names = {
        stage: find_varying_settings(group) for stage, group in settings_by_stage.items()
    }
    labels = {}
    for critic, settings in zip(critics, all_settings, strict=True):
        stage_name = critic.identity["name"]
        label_settings = {
            name: value for name, value in settings.items() if name in varying_names[stage_name]
        }
        labels[critic.key] = format_label(stage_name, label_settings)
    return labels
