"""A stage's estimated duration, for the scheduling order and the estimate of the time left."""

from collections.abc import Mapping
from typing import Any

from offsweep.algorithms.step_schedule import get_final_step

SECONDS_PER_MULTIPLY_ADD = 2.5e-11
SECONDS_PER_EPISODE = 0.12
MIN_SECONDS_PER_STEP = 3e-4  # the overhead of an update, which dominates for a small network


def estimate_training_seconds(settings: Mapping[str, Any], matmuls_per_step: float) -> float:
    """Estimate a training stage's duration, in seconds on one core."""
    # One hidden-layer matmul, for one row of the batch: width² for the default two equal layers.
    multiply_adds_per_row = sum(width**2 for width in settings["hidden"]) / 2
    multiply_adds_per_step = matmuls_per_step * settings["batch_size"] * multiply_adds_per_row
    step_seconds = multiply_adds_per_step * SECONDS_PER_MULTIPLY_ADD
    return float(get_final_step(settings) * max(step_seconds, MIN_SECONDS_PER_STEP))
