"""`diagnose`: measure a sweep's critics, and add the verdicts to its report."""

from functools import partial
from pathlib import Path
from typing import Literal, Unpack, overload

from offsweep.api.launch import Detached, launch_workflow
from offsweep.api.options import AnalysisKeywords, ExecutionKeywords, parse_launch_options
from offsweep.api.report import Report
from offsweep.diagnosis.planner import plan_diagnosis
from offsweep.execution.executor import Executor
from offsweep.planning.analysis_planner import AnalysisPlanner
from offsweep.storage.store import Store


@overload
def diagnose(
    store: str | Path, *, detach: Literal[False] = False, **options: Unpack[AnalysisKeywords]
) -> Report: ...
@overload
def diagnose(
    store: str | Path, *, detach: bool, **options: Unpack[AnalysisKeywords]
) -> Report | Detached: ...
def diagnose(
    store: str | Path,
    *,
    sweep: str | None = None,
    detach: bool = False,
    **options: Unpack[ExecutionKeywords],
) -> Report | Detached:
    """Test whether a sweep's trained critics are reliable for actions outside the dataset.

    Args:
        store: The directory or URI of the store.
        sweep: The sweep's name. Required if the store has several sweeps.
        detach, **options: As for `offsweep.sweep`.

    Returns:
        The sweep's report, in which `critics` has one row per critic; or a `Detached` if `detach`
        is true. The errors of failed stages are in `Report.analysis_failures`.

    Raises:
        InputError: The store or the sweep does not exist, or an option is invalid.
        RunError, StorageError, TypeError: As for `offsweep.sweep`.
    """
    launch_options = parse_launch_options(diagnose, options, detach)
    opened_store = Store.open(store)
    planner = AnalysisPlanner(opened_store, opened_store.read_manifest(sweep))
    diagnosis_record = plan_diagnosis(planner)  # also adds the stages to `planner`
    workflow = partial(Executor.compute_missing_stages, record=diagnosis_record)
    return launch_workflow(workflow, planner.build_plan(), opened_store, launch_options)
