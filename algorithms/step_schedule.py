"""What a training stage's settings imply about its steps. Planning imports this without torch."""

import math
from collections.abc import Mapping
from typing import Any

STOP_STEP = "stop-step"
"""An optional stage setting: the step after which training stops. Everything else, such as a
learning-rate schedule, still follows `steps`. No algorithm's field can have this name."""

MIN_COMPILED_STEPS = 1000
"""With fewer steps, compiling takes longer than it saves."""


def get_final_step(settings: Mapping[str, Any]) -> int:
    return int(min(settings["steps"], settings.get(STOP_STEP, math.inf)))


def list_snapshot_steps(settings: Mapping[str, Any]) -> list[int]:
    """Return the steps, in increasing order, after which the stage saves a copy of its actor."""
    step_count, snapshot_count = settings["steps"], settings.get("snapshots", 0)
    steps = {math.ceil(step_count * (i + 1) / snapshot_count) for i in range(snapshot_count)}
    final_step = get_final_step(settings)
    return sorted(step for step in steps if step <= final_step)


def should_compile(settings: Mapping[str, Any]) -> bool:
    """Return whether the stage compiles its updates, on a machine that has a compiler."""
    mode = settings.get("compile", False)
    return bool(mode == "always" or (mode and settings["steps"] >= MIN_COMPILED_STEPS))
