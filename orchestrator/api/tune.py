"""`tune`: a hyperparameter search, run as a series of sweeps on one store."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from offsweep.api.launch import Detached, launch_workflow
from offsweep.api.options import ExecutionKeywords, SweepKeywords, parse_launch_options
from offsweep.api.report import Report
from offsweep.core.errors import prefix_errors
from offsweep.core.import_paths import ImportDirectories
from offsweep.planning.auto_precision import resolve_auto_precision
from offsweep.planning.planner import Planner
from offsweep.spec import loader
from offsweep.storage.store import Store
from offsweep.tuning.best_spec import create_spec_template
from offsweep.tuning.search import resolve_selection_method, run_search
from offsweep.tuning.search_space import parse_search_space


@overload
def tune(
    spec: loader.SpecLike,
    out: str | Path,
    *,
    detach: Literal[False] = False,
    **options: Unpack[SweepKeywords],
) -> Report: ...
@overload
def tune(
    spec: loader.SpecLike, out: str | Path, *, detach: bool, **options: Unpack[SweepKeywords]
) -> Report | Detached: ...
def tune(
    spec: loader.SpecLike,
    out: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    name: str | None = None,
    callbacks: Sequence[Any] = (),
    detach: bool = False,
    **options: Unpack[ExecutionKeywords],
) -> Report | Detached:
    """Select hyperparameters on the spec's seeds, confirm them on unused seeds, and report.

    Args:
        spec: As for `sweep`. Exactly one entry of `algorithms` has lists or ranges of values, and
            the `tune` section configures the search.
        out, overrides, name, callbacks, detach, **options: As for `sweep`.

    Returns:
        The report, with the result in `verdicts` and `winning_spec`; or a `Detached` if `detach`
        is true.

    Raises:
        InputError: As for `sweep`; or the search has too few confirmation seeds, or datasets
            whose scores cannot be pooled.
        RunError: As for `sweep`; or a run on the spec's seeds failed, or every candidate equals
            its baseline.
        StorageError, TypeError: As for `sweep`.
    """
    launch_options = parse_launch_options(tune, options, detach)
    raw_spec = loader.read_spec(spec, overrides or {})
    store = Store.open(out)
    with prefix_errors(raw_spec.origin):
        space = parse_search_space(raw_spec)
        execution = launch_options.execution
        resolved_spec = resolve_auto_precision(
            space.spec, store, name or raw_spec.name, execution.device, bool(execution.address)
        )
        space = replace(space, spec=resolved_spec)
        planner = Planner(space.spec, store, name)
        plan = planner.build_plan()
        selection_method = resolve_selection_method(space, plan.manifest)
    # The workflow may be pickled for a cluster, so use the manifest's copy of the spec, which has
    # no in-memory datasets.
    raw_spec = replace(
        raw_spec, content=plan.manifest.spec, base_directory=raw_spec.base_directory.absolute()
    )
    # The workflow needs no `import_directories`, which are local paths: `launch_workflow` has the
    # plan's copy, and a Ray job imports from its working directory.
    portable_spec = replace(
        space.spec, datasets=[], raw_spec=raw_spec, import_directories=ImportDirectories()
    )
    # The workflow reads imported datasets from the store, so their local sources are dropped.
    datasets = [dataset.with_node(dataset.node.without_source()) for dataset in planner.datasets]
    space = replace(space, spec=portable_spec)
    best_spec_template = create_spec_template(raw_spec, store.directory)
    workflow = partial(run_search, space, datasets, selection_method, best_spec_template)
    return launch_workflow(workflow, plan, store, launch_options, callbacks)
