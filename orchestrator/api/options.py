"""The keyword arguments that `sweep`, `tune`, `diagnose` and `ope` have in common."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from offsweep.core.errors import format_suggestion
from offsweep.execution.options import Device, ExecutionOptions


class ExecutionKeywords(TypedDict, total=False):
    """Where and how stages run. No stage key depends on these options."""

    address: str | None
    """The address of a Ray cluster. By default, a local Ray instance is started."""
    cpus: int | None
    """The maximum number of CPU cores to use. By default, all of them."""
    device: Device
    """The training device. The default, "auto", is a GPU if one is available."""
    population: int | None
    """The maximum number of training stages that run together as one vectorised batch.

    By default, 64 on a GPU and 1 on a CPU.
    """
    quiet: bool
    """Whether to suppress progress output. False by default."""


class SweepKeywords(ExecutionKeywords, total=False):
    """For the overloads of `sweep` and `tune`: every keyword except `detach`."""

    overrides: Mapping[str, Any] | None
    name: str | None
    callbacks: Sequence[Any]


class AnalysisKeywords(ExecutionKeywords, total=False):
    """For the overloads of `diagnose` and `ope`: their common keywords except `detach`."""

    sweep: str | None


@dataclass(frozen=True)
class LaunchOptions:
    execution: ExecutionOptions
    quiet: bool
    detach: bool


def parse_launch_options(
    function: Callable[..., object], keywords: ExecutionKeywords, detach: bool
) -> LaunchOptions:
    """Validate the `**options` that the public `function`, such as `sweep`, received.

    Raises:
        TypeError: A keyword is unknown. Python does not check `**options` against a TypedDict.
        InputError: A value is invalid.
    """
    valid_names = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]
    valid_names += ExecutionKeywords.__annotations__
    for name in keywords:
        if name not in valid_names:
            raise TypeError(
                f"{function.__name__}() got an unexpected keyword argument {name!r}; "
                f"{format_suggestion(name, valid_names)}"
            )
    arguments: dict[str, Any] = dict(keywords)
    quiet = arguments.pop("quiet", False)
    return LaunchOptions(ExecutionOptions(**arguments), quiet, detach)
