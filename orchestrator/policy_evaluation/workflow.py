"""Planning and executing the off-policy evaluation (OPE) stages of a sweep."""

from offsweep.execution.executor import Executor
from offsweep.planning.analysis_planner import AnalysisPlanner
from offsweep.planning.planner import Plan
from offsweep.policy_evaluation.planner import OPESettings, SelectionEstimator, plan_ope


def run_ope(
    settings: OPESettings,
    executor: Executor,
    sweep_plan: Plan,
    selection_estimator: SelectionEstimator | None = None,
) -> None:
    """Plan and run the OPE stages of the runs in `sweep_plan.manifest`.

    It plans and executes twice, since the in-sample improvement bounds from the first execution
    decide which runs get a held-out test.
    """
    previous_keys: set[str] = set()
    for _ in range(2):
        planner = AnalysisPlanner(executor.store, sweep_plan.manifest)
        record = plan_ope(planner, settings, selection_estimator)
        plan = planner.build_plan()
        has_new_stages = not plan.nodes.keys() <= previous_keys
        if has_new_stages or not plan.nodes:  # executing an empty plan stores `record`
            executor.compute_missing_stages(plan, record=record)
        previous_keys = set(plan.nodes)
