"""Options and Ctrl-C handling that several commands share."""

import inspect
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

import typer

from offsweep.execution.options import DEFAULT_GPU_POPULATION, Device

Command = TypeVar("Command", bound=Callable[..., None])

SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="A.B=VALUE", help="Override one value, parsed as YAML. Repeatable."
    ),
]


def _declare_execution_options(
    *,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="RAY",
            help="A Ray cluster's address, such as http://127.0.0.1:8265; "
            "or auto, if this machine is a node of the cluster.",
        ),
    ] = None,
    detach: Annotated[
        bool,
        typer.Option("--detach", help="Submit a Ray job to the cluster, and exit once it starts."),
    ] = False,
    cpus: Annotated[
        int | None, typer.Option(min=1, help="The number of CPU cores to use; by default, all.")
    ] = None,
    device: Annotated[
        Device, typer.Option(help="The training device; auto selects a GPU if one is available.")
    ] = "auto",
    population: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The maximum number of training stages in one vectorised batch; "
            f"by default, {DEFAULT_GPU_POPULATION} on a GPU and 1 on a CPU.",
        ),
    ] = None,
) -> None:
    """Never called: `add_execution_options` copies this signature. The names match the API's."""


def add_execution_options(command: Command) -> Command:
    """Make Typer pass the execution options to `command`, whose last parameter is `**options`."""
    signature = inspect.signature(command)
    *command_parameters, _options_parameter = signature.parameters.values()
    execution_parameters = inspect.signature(_declare_execution_options).parameters.values()
    full_signature = signature.replace(parameters=[*command_parameters, *execution_parameters])
    command.__signature__ = full_signature  # type: ignore[attr-defined]
    return command


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the `KEY=VALUE` arguments of `--set`."""
    from offsweep.spec.loader import parse_overrides

    return parse_overrides(assignments or [])


@contextmanager
def handle_interrupt() -> Iterator[None]:
    """On Ctrl-C, print the command that resumes the work, and exit with code 130."""
    try:
        yield
    except KeyboardInterrupt:
        command = shlex.join(["offsweep", *sys.argv[1:]])
        print(f"\nInterrupted. Progress is saved; to resume, run:\n  {command}", file=sys.stderr)
        raise typer.Exit(130) from None
