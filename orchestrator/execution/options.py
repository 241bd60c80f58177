"""Execution options: where and how a sweep runs. They do not affect stage keys."""

from dataclasses import dataclass
from typing import Literal, get_args

from offsweep.core.errors import InputError, format_suggestion

Device = Literal["auto", "cpu", "gpu"]
DEVICES = get_args(Device)
DEFAULT_GPU_POPULATION = 64
MAX_TRIALS_PER_GPU = 4
"""While one trial compiles, samples batches or writes files, the others keep the GPU busy."""


@dataclass(frozen=True)
class ExecutionOptions:
    """The cluster and resources to run on. An invalid value raises `InputError`."""

    address: str | None = None
    """The address of a Ray cluster. If None, a local Ray instance is started."""
    cpus: int | None = None
    """Locally, the maximum number of cores. On a cluster, the maximum of concurrent trials."""
    device: Device = "auto"
    population: int | None = None
    """The maximum number of stages that one trial trains as a vectorised batch.

    None means DEFAULT_GPU_POPULATION on a GPU, and 1 on a CPU. The term is unrelated to Population
    Based Training.
    """

    def __post_init__(self) -> None:
        if self.device not in DEVICES:
            raise InputError(
                f"{self.device} is not a device; {format_suggestion(self.device, DEVICES)}"
            )
        for name in ("cpus", "population"):
            value = getattr(self, name)
            is_positive_integer = type(value) is int and value > 0
            if value is not None and not is_positive_integer:
                raise InputError(f"{name} is {value!r}, but should be a positive integer")
