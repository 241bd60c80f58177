"""Planning the dynamics ensemble and the identifiability test that `ope` and `diagnose` share."""

from collections.abc import Sequence

from offsweep.algorithms.dynamics_settings import (
    DYNAMICS_METRICS,
    MATMULS_PER_MEMBER,
    DynamicsSettings,
)
from offsweep.planning import stage_ids
from offsweep.planning.analysis_planner import AnalysisPlanner
from offsweep.storage.manifest import Run

NORMALIZATION = {"normalise": True, "std_epsilon": 1e-3}
"""For every stage that uses the ensemble, whatever the settings of the evaluated policies."""
ROWS_PER_STEP = 5  # by default, a small dataset gets one update per this many rows
MIN_DEFAULT_STEPS = 100


def get_first_trained_runs(planner: AnalysisPlanner, runs: Sequence[Run]) -> dict[str, Run]:
    """Return each dataset's first run that has a policy, by dataset name."""
    first_runs: dict[str, Run] = {}
    for run in runs:
        if run.policy in planner.done_records:
            first_runs.setdefault(run.dataset, run)
    return first_runs


def get_max_default_steps(planner: AnalysisPlanner, run: Run) -> int:
    row_count: int = planner.done_records[run.stages["dataset"]].facts["transitions"]
    return max(MIN_DEFAULT_STEPS, row_count // ROWS_PER_STEP)


def plan_identifiability(
    planner: AnalysisPlanner, run: Run, settings: DynamicsSettings
) -> dict[str, str]:
    """Plan the test on the dataset of `run`. Return the keys of `dynamics` and `identifiability`.

    The ensemble's random seed depends on its stage's name, so its weights and priors differ from
    those of every ensemble that a policy was trained in.
    """
    dataset_parent = {"dataset": run.stages["dataset"]}
    training_settings = settings.get_dynamics_stage_settings(get_max_default_steps(planner, run))
    is_compiled = planner.done_records[run.policy].identity["settings"]["compile"]
    ensemble_key = planner.add_training_stage(
        stage_ids.HELD_OUT_DYNAMICS,
        training_settings | NORMALIZATION | {"compile": is_compiled},
        dataset_parent,
        run.dataset,
        seed=0,
        metric_names=DYNAMICS_METRICS,
        matmuls_per_step=MATMULS_PER_MEMBER * settings.dynamics_members,
    )
    parents = dataset_parent | {"dynamics": ensemble_key}
    test_settings = NORMALIZATION | planner.manifest.get_dataset(run.dataset).stage_settings
    test_key = planner.add_stage(stage_ids.IDENTIFIABILITY, test_settings, parents, run.dataset)
    return {"dynamics": ensemble_key, "identifiability": test_key}
