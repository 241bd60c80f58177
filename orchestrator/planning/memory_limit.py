"""Rejecting, at planning time, a training stage that is too large for memory."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from offsweep.core.errors import InputError

# A constant, not this machine's memory: a plan made on a laptop may run on larger machines.
MAX_STAGE_BYTES = 128 * 2**30

BYTES_PER_FLOAT = 4
# The weights and Adam's two moments (3), their updated values (3), and the gradient (1).
COPIES_PER_NETWORK = 7
COPIES_PER_SNAPSHOT = 2  # the tensors, and their serialised form
COPIES_PER_ACTIVATION = 2  # its value and its gradient
# A forward and backward pass takes three matrix multiplications per layer.
MATMULS_PER_PASS = 3
DEFAULT_CRITIC_COUNT = 2


def estimate_stage_bytes(
    settings: Mapping[str, Any], matmuls_per_step: float, dimensions: Sequence[int]
) -> dict[str, float]:
    """Estimate a stage's peak memory by component, without the dataset.

    `dimensions` is (obs_dim, action_dim). Every network is assumed to have the actor's size.
    """
    obs_dim, action_dim = dimensions
    layer_sizes = [obs_dim, *settings["hidden"], action_dim]
    parameter_count = sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(layer_sizes))
    # A stage has the setting `snapshots` (copies of the policy saved during training) if it trains
    # an actor, and `critic_lr` if it trains critics.
    actor_count = int("snapshots" in settings)
    default_critic_count = DEFAULT_CRITIC_COUNT if "critic_lr" in settings else 0
    critic_count = _get_ensemble_size(settings) or default_critic_count
    network_count = max(1, actor_count + critic_count)
    snapshot_count = min(settings.get("snapshots", 0), settings["steps"])
    pass_count = max(1, matmuls_per_step / MATMULS_PER_PASS)
    activation_count = pass_count * settings["batch_size"] * sum(layer_sizes)
    float_counts = {
        "weights and optimiser state": COPIES_PER_NETWORK * network_count * parameter_count,
        "snapshots": COPIES_PER_SNAPSHOT * snapshot_count * parameter_count,
        "activations": COPIES_PER_ACTIVATION * activation_count,
    }
    return {component: BYTES_PER_FLOAT * count for component, count in float_counts.items()}


def check_stage_memory(
    title: str, settings: Mapping[str, Any], matmuls_per_step: float, dimensions: Sequence[int]
) -> None:
    """Raise an InputError if the stage's estimate exceeds MAX_STAGE_BYTES."""
    estimate = estimate_stage_bytes(settings, matmuls_per_step, dimensions)
    total_bytes = sum(estimate.values())
    if total_bytes <= MAX_STAGE_BYTES:
        return
    components = ", ".join(f"{name} {_format_gib(size)}" for name, size in estimate.items())
    keys = [key for key in ("hidden", "batch_size", "snapshots", "members") if key in settings]
    raise InputError(
        f"{title} needs about {_format_gib(total_bytes)} of memory ({components}), and the limit "
        f"for a stage is {_format_gib(MAX_STAGE_BYTES)}; reduce {' or '.join(keys)}"
    )


def _get_ensemble_size(settings: Mapping[str, Any]) -> int:
    """Return the number of critics in an ensemble, or 0 if the stage has no ensemble."""
    members = settings.get("members")  # in a user's algorithm, this setting may have any type
    return members if isinstance(members, int) else 0


def _format_gib(byte_count: float) -> str:
    return f"{byte_count / 2**30:,.0f} GiB"
