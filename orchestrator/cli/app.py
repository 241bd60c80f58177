"""The `offsweep` commands. The Python API is imported lazily, so that `--help` is fast."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import offsweep
from offsweep.cli import data, output
from offsweep.cli.dry_run_output import show_dry_run
from offsweep.cli.options import (
    SetOption,
    add_execution_options,
    handle_interrupt,
    parse_assignments,
)
from offsweep.core.errors import PATH_ERRORS, InputError, RunError

app = typer.Typer(
    help="Offline reinforcement learning sweeps, from a search space to a paper-style report.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")


SpecArgument = Annotated[
    str,
    typer.Argument(
        help="A YAML file, or a built-in search space, such as quickstart or tune_beta."
    ),
]
OutputStoreOption = Annotated[
    str, typer.Option(metavar="STORE", help="The result store: a directory or s3://BUCKET/PATH.")
]
StoreArgument = Annotated[str, typer.Argument(help="The store that a sweep wrote to.")]
RunArgument = Annotated[
    str, typer.Argument(help="A run id, as listed by status, or a unique prefix.")
]
NameOption = Annotated[
    str | None, typer.Option(help="The sweep's name; by default, the spec's file name.")
]
CallbackOption = Annotated[
    list[str] | None,
    typer.Option("--callback", metavar="FILE.py:NAME", help="A Ray Tune callback. Repeatable."),
]
SweepOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The name of one sweep in the store.")
]


@app.command()
@add_execution_options
def sweep(
    spec: SpecArgument,
    out: OutputStoreOption,
    assignments: SetOption = None,
    name: NameOption = None,
    callbacks: CallbackOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the stages that would be computed, and why.")
    ] = False,
    **options: Any,
) -> None:
    """Train and evaluate every run of a spec, reusing stored results, and write the report."""
    overrides = parse_assignments(assignments)
    if dry_run:
        dry_run_result = offsweep.dry_run(
            spec,
            out,
            overrides=overrides,
            name=name,
            device=options["device"],
            address=options["address"],
        )
        show_dry_run(dry_run_result)
        return
    with handle_interrupt():
        result = offsweep.sweep(
            spec, out, overrides=overrides, name=name, callbacks=callbacks or [], **options
        )
        _show_result(result)


@app.command()
@add_execution_options
def tune(
    spec: SpecArgument,
    out: OutputStoreOption,
    assignments: SetOption = None,
    name: NameOption = None,
    callbacks: CallbackOption = None,
    **options: Any,
) -> None:
    """Search for the best hyperparameters, and confirm them on seeds unused by the search."""
    overrides = parse_assignments(assignments)
    with handle_interrupt():
        result = offsweep.tune(
            spec, out, overrides=overrides, name=name, callbacks=callbacks or [], **options
        )
        _show_result(result)


@app.command()
def status(store: StoreArgument, sweep: SweepOption = None) -> None:
    """Show each run's id and status, and the estimated time remaining."""
    output.show_status(offsweep.status(store, sweep=sweep))


@app.command()
def report(
    sources: Annotated[
        list[str], typer.Argument(help="Stores, and CSV, Excel or Parquet tables of scores.")
    ],
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="The output directory; for one sweep, STORE/reports/NAME by default.",
        ),
    ] = None,
    sweep: SweepOption = None,
    all_sweeps: Annotated[
        bool, typer.Option("--all", help="Include every sweep of each store.")
    ] = False,
    reps: Annotated[
        int, typer.Option(min=100, max=10**6, help="The number of bootstrap replications.")
    ] = 50_000,
    expert_score: Annotated[
        float | None,
        typer.Option(help="An expert policy's score in the score tables, such as 1 or 100."),
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None,
        typer.Option(help="The score tables' decimal separator, if it cannot be inferred."),
    ] = None,
) -> None:
    """Write the HTML page, tables and figures for sweeps and external scores, without Ray."""
    result = offsweep.report(
        sources,
        out,
        sweep=sweep,
        all_sweeps=all_sweeps,
        reps=reps,
        expert_score=expert_score,
        decimal=decimal,
    )
    _show_result(result)


@app.command()
def export(
    store: StoreArgument,
    run: RunArgument,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The output file: .onnx, .pt2 or .safetensors.")
    ],
    max_deviation: Annotated[
        list[float] | None,
        typer.Option(
            metavar="DISTANCE",
            help="Keep each action within DISTANCE of the BC policy's, in the action's own units. "
            "Give it once, or once per action.",
        ),
    ] = None,
    range_output: Annotated[
        bool,
        typer.Option(
            "--range-output",
            help="Make a .pt2 file return (action, out_of_range). Other formats always have both.",
        ),
    ] = False,
) -> None:
    """Save a run's policy as a file that maps raw observations to actions."""
    metadata = offsweep.export(
        store, run, out, max_deviation=max_deviation or None, range_output=range_output
    )
    inputs = ", ".join(metadata["observation_columns"])
    outputs = ", ".join(metadata["action_columns"])
    print(
        f"Wrote {out}: {metadata['algorithm']} on {metadata['dataset']}, seed {metadata['seed']}."
    )
    print(f"It maps {inputs} to {outputs}.")
    if metadata["history"] > 1:
        print("It stacks that history by itself; docs/running.md shows how to call it.")
    for warning in metadata["warnings"]:
        print(f"Warning: {warning}")


@app.command()
def record(
    store: StoreArgument,
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The output file: .mp4 or .gif.")],
    episode: Annotated[
        int, typer.Option(min=0, help="The index of the evaluation episode to show.")
    ] = 0,
) -> None:
    """Save a video of a run's policy in its simulator. No display is needed."""
    recording = offsweep.record(store, run, out, episode=episode)
    outcome = {None: "", True: ", and reaches its goal", False: ", and misses its goal"}
    print(
        f"Wrote {out}: {recording.frames / recording.frame_rate:.1f} s. The episode has "
        f"{recording.steps:,} steps and a return of {recording.episode_return:,.1f}"
        f"{outcome[recording.success]}."
    )


@app.command()
@add_execution_options
def diagnose(store: StoreArgument, sweep: SweepOption = None, **options: Any) -> None:
    """Test whether a sweep's critics are reliable for actions outside the dataset."""
    with handle_interrupt():
        result = offsweep.diagnose(store, sweep=sweep, **options)
    _show_result(result, ["critics", "identifiability"])


@app.command()
@add_execution_options
def ope(
    store: StoreArgument,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="An estimator setting, such as gamma=0.9 or steps=50000. Repeatable.",
        ),
    ] = None,
    sweep: SweepOption = None,
    **options: Any,
) -> None:
    """Off-policy evaluation: estimate each policy's return from the dataset, with no simulator."""
    settings = parse_assignments(assignments)
    with handle_interrupt():
        result = offsweep.ope(store, settings=settings, sweep=sweep, **options)
    _show_result(result, ["estimates", "identifiability", "recommendation"])


@app.command()
def study(
    name: Annotated[
        str, typer.Argument(help="coverage, bandits, linear, bounds, lineworld or shift.")
    ],
    out: Annotated[
        str, typer.Option(metavar="DIR", help="A new directory, or one that holds other studies.")
    ],
    seeds: Annotated[int, typer.Option(help="The number of random seeds, from 2 to 100.")] = 10,
) -> None:
    """Run a small experiment on what can and cannot be learned from an offline dataset."""
    result = offsweep.study(name, out, seeds=seeds)
    output.show_table(result.table)
    print("", *result.findings, f"Figure: {out}/{name}.png", sep="\n")


@app.command()
def clean(
    store: StoreArgument,
    older_than: Annotated[
        float,
        typer.Option(
            min=0,
            metavar="MINUTES",
            help="Skip attempts that wrote a file in the last MINUTES minutes.",
        ),
    ] = 60,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the files that would be removed.")
    ] = False,
) -> None:
    """Remove the files of abandoned stage attempts. Keep results and resumable checkpoints."""
    result = offsweep.clean(store, older_than=older_than, dry_run=dry_run)
    output.show_cleanup(result, dry_run)


def _show_result(
    result: "offsweep.Report | offsweep.Detached", section_names: Sequence[str] = ()
) -> None:
    """Print the whole report or some sections.

    Exit with code 1 if a run diverged, failed or is missing or, for sections, if a stage of
    `diagnose` or `ope` failed.
    """
    if isinstance(result, offsweep.Detached):
        output.show_detached_job(result)
        return
    if section_names:
        output.show_sections(result, section_names)
        failures = result.analysis_failures
    else:
        output.show_report(result)
        failures = result.problems
    if failures:
        raise typer.Exit(1)


def main() -> None:
    """Run the CLI. The exit code is 0 on success, 1 if work failed, and 2 on invalid input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # stdout may be unable to encode β
    try:
        app(prog_name="offsweep")
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, (InputError, *PATH_ERRORS)) else 1)
