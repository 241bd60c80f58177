"""The `offsweep data` commands."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import offsweep
from offsweep.cli import output
from offsweep.cli.options import SetOption, handle_interrupt, parse_assignments
from offsweep.core.errors import InputError, prefix_errors

if TYPE_CHECKING:
    from offsweep.data.collection.online_td3 import EvaluationResult
    from offsweep.spec.datasets import DatasetEntry

app = typer.Typer(help="List, describe, check and collect datasets.", no_args_is_help=True)

DatasetArgument = Annotated[
    list[str],
    typer.Argument(
        help="A dataset's id, directory, glob pattern or files; or a spec, for all of its datasets."
    ),
]
DatasetEnvOption = Annotated[
    str | None, typer.Option(metavar="ID", help="The dataset's environment, if it has one.")
]
DatasetPhysicsOption = Annotated[
    Literal["current", "d4rl"] | None,
    typer.Option(help="Which MuJoCo body masses to simulate; by default, the dataset's own."),
]
EnvOption = Annotated[
    str, typer.Option(metavar="ID", help="A Gymnasium environment id or an import path.")
]
PhysicsOption = Annotated[
    Literal["current", "d4rl"],
    typer.Option(help="Which MuJoCo body masses to simulate; d4rl means as before version 2.1.1."),
]
OutputFileOption = Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32, help="The random seed.")]


@app.command("list")
def list_datasets() -> None:
    """List the datasets that can be loaded by id."""
    output.show_table(offsweep.data.available())


@app.command()
def info(
    dataset: DatasetArgument,
    env: DatasetEnvOption = None,
    physics: DatasetPhysicsOption = None,
    assignments: SetOption = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object per dataset.")
    ] = False,
) -> None:
    """Show a dataset's size, episodes and returns."""
    for entry in _resolve_dataset_entries(dataset, env, physics, assignments):
        with redirect_stdout(sys.stderr):  # an environment may print when imported or created
            summary = offsweep.data.info(entry)
        if as_json:
            print(json.dumps(summary))
            continue
        for name, value in summary.items():
            if name != "notes":
                print(f"{name.replace('_', ' '):<25}{_format_summary_value(value)}")
        print(*summary["notes"], sep="\n")


@app.command()
def check(
    dataset: DatasetArgument,
    env: DatasetEnvOption = None,
    physics: DatasetPhysicsOption = None,
    assignments: SetOption = None,
) -> None:
    """Check a dataset's action noise, columns, action bounds, episodes, rewards and dynamics."""
    for entry in _resolve_dataset_entries(dataset, env, physics, assignments):
        findings = offsweep.data.check(entry)
        print(entry.name)
        for finding in findings:
            print(f"  {finding.level:<8} {finding.topic}: {finding.message}")


@app.command()
def collect(
    env: EnvOption,
    policy: Annotated[
        str,
        typer.Option(
            help="A built-in policy, a policy file, a Stable-Baselines3 zip or hf:owner/name."
        ),
    ],
    steps: Annotated[
        int, typer.Option(min=1, max=10**10, help="The number of transitions to collect.")
    ],
    out: OutputFileOption,
    seed: SeedOption = 0,
    noise: Annotated[
        float,
        typer.Option(
            min=0, max=100, help="The standard deviation of Gaussian noise on actions scaled to ±1."
        ),
    ] = 0,
    physics: PhysicsOption = "current",
) -> None:
    """Roll out a behaviour policy, and save the transitions in D4RL's HDF5 layout."""
    dataset = offsweep.data.collect(
        env, policy, steps, out, seed=seed, noise=noise, physics=physics
    )
    print(
        f"Wrote {out}: {len(dataset):,} transitions in {len(dataset.returns):,} episodes, "
        f"with a mean return of {dataset.mean_return:,.1f}."
    )


@app.command()
def train_policy(
    env: EnvOption,
    out: OutputFileOption,
    steps: Annotated[
        int, typer.Option(min=1, max=10**10, help="The maximum number of environment steps.")
    ] = 1_000_000,
    score: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="Stop once the normalised score is in this range."),
    ] = None,
    seed: SeedOption = 0,
    physics: PhysicsOption = "current",
) -> None:
    """Train a behaviour policy with online TD3. Run the same command again to resume."""
    from offsweep.compilation import toolchain

    def show_evaluation(evaluation: "EvaluationResult") -> None:
        score_text = "" if evaluation.score is None else f", score {evaluation.score:.1f}"
        print(
            f"{evaluation.steps:>10,} steps: return {evaluation.mean_return:,.1f}{score_text} "
            f"over {evaluation.episodes} episodes",
            flush=True,
        )

    if toolchain_error := toolchain.find_toolchain_error():
        print(toolchain_error, file=sys.stderr)
    with handle_interrupt():
        offsweep.data.train_policy(
            env,
            out,
            steps=steps,
            score=score,
            seed=seed,
            physics=physics,
            on_evaluation=show_evaluation,
        )
    print(f"Wrote {out}. Keep {out}.checkpoint to continue training later.")


def _resolve_dataset_entries(
    refs: list[str], env: str | None, physics: str | None, assignments: list[str] | None
) -> list["DatasetEntry"]:
    """Return the datasets of a spec file, or the one dataset with the id or the paths `refs`."""
    from offsweep.spec import datasets, loader, schema

    overrides = parse_assignments(assignments)
    ref, *other_paths = refs
    if not other_paths and Path(ref).suffix.lower() in (".yaml", ".yml"):
        if env or physics:
            option = "--env" if env else "--physics"
            raise InputError(f"{option} is for a single dataset; in a spec, set it on each dataset")
        raw_spec = loader.read_spec(ref, overrides)
        with prefix_errors(raw_spec.origin):
            return list(schema.validate_spec(raw_spec).datasets)
    is_id = datasets.is_dataset_id(ref) and not other_paths and not Path(ref).exists()
    content: dict[str, Any] = {"ref": ref} if is_id else {"path": refs}
    if env:
        content["env"] = {"id": env}
    if physics:
        content["physics"] = physics
    content = loader.apply_overrides(content, overrides)
    return [datasets.parse_dataset_entry(content, key_prefix="", base_directory=Path())]


def _format_summary_value(value: Any) -> str:
    if isinstance(value, list):  # column names
        return ", ".join(value) or "unnamed"
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    if isinstance(value, float):
        return f"{value:,.1f}"
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)
