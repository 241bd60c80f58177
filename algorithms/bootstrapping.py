"""Base classes that hold the settings common to algorithms with a critic."""

import math
from typing import Annotated

from pydantic import Field

from offsweep.algorithms.field_types import Count, NonNegative, Positive, UnitInterval
from offsweep.algorithms.stages import Algorithm

CRITIC_SETTINGS = ("critic_lr", "gamma", "tau", "target_every")


def estimate_converged_fraction(updates: int, target_every: int, tau: float, gamma: float) -> float:
    """Estimate the ratio of Q to its converged value, as 1 − γⁿ ≈ 1 − exp(−n (1 − γ)).

    n = tau · (updates // target_every) is the number of Bellman backups that training amounts to.
    """
    return 1 - math.exp(-(updates // target_every) * tau * (1 - gamma))


class DiscountedAlgorithm(Algorithm):
    """An algorithm with an actor, a value function and a discount factor."""

    actor_lr: Positive = 3e-4
    critic_lr: Positive = 3e-4
    gamma: UnitInterval = 0.99


class Bootstrapping(DiscountedAlgorithm):
    """An algorithm whose critic bootstraps from a target network with Polyak rate `tau`."""

    tau: Annotated[Positive, Field(le=1)] = 0.005

    @property
    def target_update_schedule(self) -> tuple[int, int]:
        """(critic updates in total, critic updates per update of the target network)."""
        return self.steps, 1

    def get_caveats(self) -> list[str]:
        update_count, target_every = self.target_update_schedule
        converged_fraction = estimate_converged_fraction(
            update_count, target_every, self.tau, self.gamma
        )
        if converged_fraction >= 0.95 or self.gamma == 1:
            return []
        return [
            f"This is a short run: after {update_count:,} updates, a critic has reached "
            f"about {converged_fraction:.0%} of its converged values."
        ]


class DelayedTargetAlgorithm(Bootstrapping):
    """Updates its target networks once per `target_every` steps.

    A policy that is trained in the same stage as the critic is updated on the same steps.
    """

    target_every: Count = 2

    @property
    def target_update_schedule(self) -> tuple[int, int]:
        return self.steps, self.target_every


class SmoothedTargetAlgorithm(DelayedTargetAlgorithm):
    """Adds clipped noise to its target actions: TD3's target policy smoothing."""

    policy_noise: NonNegative = 0.2
    noise_clip: NonNegative = 0.5
