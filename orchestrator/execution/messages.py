"""The messages between the user's process and the driver process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from offsweep.execution.options import ExecutionOptions
from offsweep.execution.preflight import PreflightCheck
from offsweep.planning.stage_node import StageNode

StageState = Literal["waiting", "running", "done", "diverged", "failed", "blocked"]
"""A stage is blocked when one of its ancestors has failed."""

SWEEP_STARTED_MESSAGE = "The sweep has started"
"""A job client searches the job's log for this text, to know when `--detach` can return."""


@dataclass(frozen=True)
class ExecutionRequest:
    """The stages that the driver is to compute, and the options to run them with."""

    nodes: Sequence[StageNode]
    """The stage graph's nodes (not Ray nodes), in topological order: parents first."""
    committed_attempts: Mapping[str, str]
    """Stage key → attempt id, for the stages that are already in the store."""
    preflight_check: PreflightCheck
    checkpoint_seconds: float
    """The interval between a training stage's checkpoints."""
    options: ExecutionOptions
    callbacks: bytes
    """Tune callbacks or their import paths, pickled by value."""


@dataclass(frozen=True)
class Connected:
    """The driver's first message, once it has connected to Ray."""

    dashboard_address: str | None
    """HOST:PORT, or None if there is no dashboard."""


@dataclass(frozen=True)
class TokenRejected:
    """The driver's first message if authentication with the cluster fails."""


@dataclass(frozen=True)
class StageEvent:
    """A change in the state or progress of the stage `key`."""

    key: str
    state: StageState
    fraction: float = 0
    """The completed fraction of a running stage, in [0, 1]."""
    reason: str = ""
    """The error message of a failed stage."""


@dataclass(frozen=True)
class GpuPlan:
    """Sent before any `StageEvent` if training uses GPUs, for the estimate of the time left."""

    populations: Sequence[Sequence[str]]
    """The stage keys of each training trial."""
    gpu_count: int


DriverMessage = StageEvent | GpuPlan | str | Exception
"""A message after `Connected`. A string is printed, and an exception aborts the sweep."""
