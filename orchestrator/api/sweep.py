"""`sweep`: plan a spec's stages, compute the missing ones, and write the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from offsweep.api.launch import Detached, launch_workflow
from offsweep.api.options import ExecutionKeywords, SweepKeywords, parse_launch_options
from offsweep.api.report import Report
from offsweep.execution.executor import Executor
from offsweep.planning.planner import make_plan
from offsweep.spec.loader import SpecLike
from offsweep.storage.store import Store


@overload
def sweep(
    spec: SpecLike,
    out: str | Path,
    *,
    detach: Literal[False] = False,
    **options: Unpack[SweepKeywords],
) -> Report: ...
@overload
def sweep(
    spec: SpecLike, out: str | Path, *, detach: bool, **options: Unpack[SweepKeywords]
) -> Report | Detached: ...
def sweep(
    spec: SpecLike,
    out: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    name: str | None = None,
    callbacks: Sequence[Any] = (),
    detach: bool = False,
    **options: Unpack[ExecutionKeywords],
) -> Report | Detached:
    """Train and evaluate every run of `spec`, reusing stored stages, and write the report.

    Args:
        spec: The path of a YAML file, the name of a built-in search space, or a mapping.
        out: The store: a directory or an `s3://BUCKET/PREFIX` URI.
        overrides: New values by dotted key path, such as `{"algorithms.phased.alpha": 5}`.
        name: The sweep's name. By default, the spec's file name.
        callbacks: Ray Tune callbacks, or their import paths. They are pickled and run in Ray
            Tune's process, so the caller's objects are not updated. A trial is one stage, or one
            population (training stages that run as one vectorised batch).
        detach: Whether to return once the sweep has started as a Ray job. Requires `address`.
        **options: The execution options. `address` is a Ray cluster's address; by default, a
            local Ray instance is started. `cpus` limits the CPU cores used. `device` is "auto" (the
            default), "cpu" or "gpu". `population` is the maximum number of stages in a population;
            the default is 64 on a GPU and 1 on a CPU. `quiet` suppresses progress output.

    Returns:
        The report, or a `Detached` if `detach` is true. A run that fails or diverges raises
        nothing: see the `status` column of `Report.runs`.

    Raises:
        InputError: The spec, a dataset or an option is invalid, or the cluster cannot run the spec.
        RunError: Ray or the Ray job failed.
        StorageError: The store could not be read or written after retries.
        TypeError: A keyword is unknown.
    """
    launch_options = parse_launch_options(sweep, options, detach)
    store = Store.open(out)
    execution = launch_options.execution
    plan = make_plan(spec, overrides, name, store, execution.device, bool(execution.address))
    return launch_workflow(Executor.run_plan, plan, store, launch_options, callbacks)
