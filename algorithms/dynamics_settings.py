"""The settings and thresholds that `model_based`, `ope` and `diagnose` share. It needs no torch."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from offsweep.algorithms.field_types import BatchSize, Count, HiddenSizes, Positive

DEFAULT_DYNAMICS_STEPS = 4000
DYNAMICS_METRICS = (
    "dynamics_loss",
    "held_out_obs_error",
    "held_out_reward_error",
    "held_out_terminal_loss",
)
MATMULS_PER_MEMBER = 4  # three for a forward and backward pass, and about one for the optimiser
MAX_DISAGREEMENT = 0.35
"""An action component is identified if its Jacobian disagreement is below this value."""
TRUST_RADIUS = 0.3
"""The trust radius at a disagreement of 0, in standard deviations of the dataset's action."""
RADIUS_DECAY = 0.7  # the fraction of the radius that is lost just below the disagreement's limit


class DynamicsSettings(BaseModel):
    """How a dynamics ensemble is trained."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dynamics_steps: Count | None = None
    dynamics_hidden: HiddenSizes = (128, 128, 128)
    dynamics_members: Annotated[Count, Field(ge=2, le=64, multiple_of=2)] = 4
    dynamics_batch_size: BatchSize = 512
    dynamics_lr: Positive = 0.04

    def get_dynamics_stage_settings(self, max_default_steps: int) -> dict[str, Any]:
        """Return the stage's settings. `max_default_steps` applies if `dynamics_steps` is None."""
        return {
            "steps": self.dynamics_steps or min(max_default_steps, DEFAULT_DYNAMICS_STEPS),
            "hidden": self.dynamics_hidden,
            "members": self.dynamics_members,
            "batch_size": self.dynamics_batch_size,
            "dynamics_lr": self.dynamics_lr,
            "activation": "silu",
            "lr_schedule": "cosine",
        }


def compute_trust_radii(
    disagreements: Sequence[float],
    max_radius: float = TRUST_RADIUS,
    limit: float = MAX_DISAGREEMENT,
) -> list[float]:
    """Return the RMS deviation from the BC policy that the data supports, per action component.

    It falls linearly from `max_radius` at a disagreement of 0. If any component reaches `limit`,
    all radii are 0: a policy that visits other states changes every component.
    """
    if not all(disagreement < limit for disagreement in disagreements):
        return [0.0] * len(disagreements)
    return [max_radius * (1 - RADIUS_DECAY / limit * value) for value in disagreements]
