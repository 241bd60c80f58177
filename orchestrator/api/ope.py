"""`ope`: off-policy evaluation of a sweep's policies, added to its report."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from offsweep.api.launch import Detached, launch_workflow
from offsweep.api.options import AnalysisKeywords, ExecutionKeywords, parse_launch_options
from offsweep.api.report import Report
from offsweep.core.validation import validate_model
from offsweep.planning.analysis_planner import AnalysisPlanner
from offsweep.policy_evaluation.planner import OPESettings, plan_ope
from offsweep.policy_evaluation.workflow import run_ope
from offsweep.storage.store import Store


class _OPEKeywords(AnalysisKeywords, total=False):
    settings: Mapping[str, Any] | None


@overload
def ope(
    store: str | Path, *, detach: Literal[False] = False, **options: Unpack[_OPEKeywords]
) -> Report: ...
@overload
def ope(
    store: str | Path, *, detach: bool, **options: Unpack[_OPEKeywords]
) -> Report | Detached: ...
def ope(
    store: str | Path,
    *,
    settings: Mapping[str, Any] | None = None,
    sweep: str | None = None,
    detach: bool = False,
    **options: Unpack[ExecutionKeywords],
) -> Report | Detached:
    """Estimate the return of each trained policy of a sweep from its dataset.

    Args:
        store: The directory or URI of the store.
        settings: The estimators' settings: `gamma`, `noise`, `steps`, `hidden`, `batch_size`,
            `critic_lr`, `precision`, and the `dynamics_*` settings of `model_based`.
        sweep: The sweep's name. Required if the store has several sweeps.
        detach, **options: As for `offsweep.sweep`.

    Returns:
        The sweep's report, in which `estimates` has one row per run and estimator, and
        `recommendations` ranks the policies; or a `Detached` if `detach` is true. The errors of
        failed stages are in `Report.analysis_failures`.

    Raises:
        InputError: The store or the sweep does not exist, or a setting or an option is invalid.
        RunError, StorageError, TypeError: As for `offsweep.sweep`.
    """
    launch_options = parse_launch_options(ope, options, detach)
    opened_store = Store.open(store)
    ope_settings = validate_model(OPESettings, dict(settings or {}), str, "a setting of ope")
    planner = AnalysisPlanner(opened_store, opened_store.read_manifest(sweep))
    # `run_ope` builds its own plans. Planning here only validates the input, and lists the user's
    # code for a Ray job to upload.
    plan_ope(planner, ope_settings)
    workflow = partial(run_ope, ope_settings)
    return launch_workflow(workflow, planner.build_plan(), opened_store, launch_options)
