"""The argument and the result of a runner, the function that computes a stage."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offsweep.planning.stage_node import StageNode
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.checkpoints import CheckpointManager
from offsweep.storage.store import Store

MetricsLogger = Callable[[int, Mapping[str, float]], None]
"""Sends a step and its metrics to TensorBoard and callbacks. Reports do not use these values."""


@dataclass(frozen=True)
class StageContext:
    node: StageNode
    store: Store
    parents: Mapping[str, CommitRecord]
    """A parent's role, such as `dataset` or `policy` → that parent's commit record."""
    checkpoints: CheckpointManager
    cache_directory: Path
    """On the local disk, and shared by all trials on the machine."""
    log_metrics: MetricsLogger
    device: str = "cpu"
    cpu_count: int = 1
    """The number of cores that are reserved for the stage."""

    def read_parent_file(self, role: str, filename: str) -> bytes:
        """Return the content of an output file of the parent stage with that `role`."""
        return self.store.read(self.parents[role], filename)


@dataclass(frozen=True)
class StageResult:
    files: Mapping[str, bytes] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """JSON values, stored as the commit record's `facts`."""
    divergence_reason: str | None = None
    """Set if the stage produced NaN or infinity. It is committed, as a retry would diverge too."""


StageGenerator = Generator[float, None, StageResult]
"""Periodically yields the completed fraction, in [0, 1], and returns the result."""
