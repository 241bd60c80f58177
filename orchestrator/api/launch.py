"""Running the work of `sweep`, `tune`, `diagnose` or `ope`, in this process or as a Ray job."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offsweep.api import job_entrypoint
from offsweep.api.options import LaunchOptions
from offsweep.api.report import Report, report
from offsweep.core.errors import InputError
from offsweep.core.import_paths import (
    find_import_directories,
    resolve_import_path,
    use_import_directories,
)
from offsweep.execution.cluster.address import DEFAULT_DASHBOARD_URL, is_dashboard_url
from offsweep.execution.cluster.payload import serialize_payload
from offsweep.execution.executor import Executor
from offsweep.planning.planner import Plan
from offsweep.storage.store import Store, check_sweep_name

Workflow = Callable[[Executor, Plan], None]
"""Executes the plan and, for `tune` and `ope`, further plans. A Ray job receives it pickled."""


@dataclass(frozen=True)
class Detached:
    """A Ray job that keeps running after the program that submitted it exits."""

    job: str
    """The submission id in Ray Jobs."""
    address: str
    """The URL of the cluster's dashboard."""
    store: str
    """The URI of the store."""
    sweep: str
    """The name of the sweep."""


def launch_workflow(
    workflow: Workflow,
    plan: Plan,
    store: Store,
    options: LaunchOptions,
    callbacks: Sequence[Any] = (),
) -> Report | Detached:
    """Run `workflow` and write the report. With `options.detach`, return once the job has started.

    The workflow is submitted as a Ray job if it is detached or the address is a dashboard URL.
    """
    callback_references = [callback for callback in callbacks if isinstance(callback, str)]
    directories = plan.import_directories.merge_with(
        find_import_directories(callback_references, Path())
    )
    # The Ray driver's PYTHONPATH and a Ray job's working directory are both built from `sys.path`.
    with use_import_directories(directories):
        return _run_or_submit(workflow, plan, store, options, callbacks)


def _run_or_submit(
    workflow: Workflow, plan: Plan, store: Store, options: LaunchOptions, callbacks: Sequence[Any]
) -> Report | Detached:
    address = options.execution.address
    if options.detach and not address:
        raise InputError(
            f"--detach needs a cluster; pass --address, such as {DEFAULT_DASHBOARD_URL}"
        )
    sweep_name = check_sweep_name(plan.manifest.name)
    resolved_callbacks = list(map(_resolve_callback, callbacks))
    pickled_callbacks = serialize_payload(resolved_callbacks)
    executor = Executor(
        store.with_sweep_retries(), options.execution, pickled_callbacks, options.quiet
    )
    executor.learner_checker.check_plan(plan)  # before a store is created or a job is submitted
    if not (options.detach or is_dashboard_url(address)):
        store.create_if_missing()
        workflow(executor, plan)
        return report(executor.store, sweep=sweep_name)

    from offsweep.execution.cluster.job_client import JobClient  # imports Ray

    callback_paths = filter(None, map(_get_callback_import_path, resolved_callbacks))
    import_paths = [*plan.inputs.import_paths, *callback_paths]
    client = JobClient(str(address), executor.console)
    store.create_if_missing()
    committed_attempts = store.get_committed_attempts()
    missing_datasets = [
        node for node in plan.inputs.dataset_nodes if node.key not in committed_attempts
    ]
    executor.import_datasets(missing_datasets)  # locally: the cluster cannot read the user's files
    job_plan = plan.prepare_for_job(import_paths)
    job_options = replace(options.execution, address="auto")  # the job runs on the head node
    job_payload = serialize_payload((workflow, job_plan, job_options, pickled_callbacks))
    client.submit_job(job_entrypoint.__name__, job_payload, job_plan, store)
    if options.detach:
        return Detached(client.job_id, client.address, store.directory.uri, sweep_name)
    client.follow_job()
    return report(store, sweep=sweep_name)


def _resolve_callback(callback: Any) -> Any:
    """Return a callback object unchanged, and a string as an importable `module:NAME`."""
    if not isinstance(callback, str):
        return callback
    try:
        import_path = resolve_import_path(callback, Path())
        pkgutil.resolve_name(import_path)
    except Exception as error:
        raise InputError(f"cannot import the callback {callback}: {error}") from None
    return import_path


def _get_callback_import_path(callback: Any) -> str | None:
    """Return the `module:name` of `callback` or its class, so that a Ray job uploads its code.

    Return None for a class defined in `__main__`, which is pickled by value.
    """
    if isinstance(callback, str):
        return callback
    module = type(callback).__module__
    return None if module == "__main__" else f"{module}:{type(callback).__qualname__}"
