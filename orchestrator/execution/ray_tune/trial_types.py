"""The dictionaries that Tune passes between the searcher and a trial."""

from typing import Literal, TypedDict

from offsweep.core.errors import InputError, StorageError
from offsweep.execution.preflight import PreflightCheck
from offsweep.execution.ready_queue import Priority
from offsweep.runners.attempt import StageAssignment

CommittedStage = tuple[str, str, Literal["done", "diverged"]]
"""(stage key, attempt id, status)."""


class TrialConfig(TypedDict):
    """A trial's config. At run time it also contains the stage's settings, under their own names.

    Users' callbacks read those settings, and the keys `stage`, `title`, `key` and `seed`, which all
    describe the trial's first stage. The other keys are for the scheduler and the worker.
    """

    stage: str
    """The stage's name, such as `critic`."""
    title: str
    key: str
    """The stage key."""
    seed: int | None
    priority: Priority
    gpus: float
    """The fraction of a GPU to reserve."""
    report_seconds: float
    """The interval between progress reports."""
    assignment: StageAssignment
    preflight_check: PreflightCheck
    fail_fast: bool
    """Whether the preflight check shortens its storage retries. True until a worker passes it."""


class TrialResult(TypedDict, total=False):
    """The result of one `StageTrainable.step`.

    At run time it also contains the latest metrics as `metrics/NAME`, and the keys that Tune adds.
    A progress report has `fraction`. A final result has `done`, and one of `committed`,
    `fatal_error`, `corruption_message` or `reason`; `fatal_error` takes precedence over `reason`.
    """

    fraction: float
    """The completed fraction of the stage, in [0, 1]."""
    step: int
    """The training step of the latest metrics."""
    done: bool
    committed: list[CommittedStage]
    fatal_error: InputError | StorageError
    """An error that aborts the whole sweep."""
    corruption_message: str
    """A message for the user, saying that one of the stage's input files is corrupt."""
    reason: str
    """The first line of the exception that the stage raised."""
    traceback: str
