"""The settings and stage declarations of ReBRAC, CQL, EDAC, AWAC and percentile BC."""

from typing import Annotated

from pydantic import Field

from offsweep.algorithms.baselines import CRITIC_METRICS, SmallCount
from offsweep.algorithms.bootstrapping import (
    CRITIC_SETTINGS,
    Bootstrapping,
    SmoothedTargetAlgorithm,
)
from offsweep.algorithms.field_types import (
    BatchSize,
    Count,
    HiddenSizes,
    LayerNormScope,
    NonNegative,
    NonNegativeInt,
    Positive,
)
from offsweep.algorithms.stages import Algorithm, Stage

THREE_LAYERS = (256, 256, 256)
ACTOR_CRITIC_SETTINGS = ("actor_lr", "critic_lr", "gamma", "tau")
SAC_METRICS = [*CRITIC_METRICS, "penalty", "actor_loss", "entropy", "multiplier"]
CQL_WARMUP_FRACTION = 0.04  # the authors' 40,000 updates, at the default `steps`


class ReBRAC(SmoothedTargetAlgorithm):
    hidden: HiddenSizes = THREE_LAYERS
    layer_norm: LayerNormScope = "critic"
    batch_size: BatchSize = 1024
    actor_lr: Positive = 1e-3
    critic_lr: Positive = 1e-3
    actor_beta: NonNegative = 0.1
    """β₁, the weight of the BC penalty in the actor's loss."""
    critic_beta: NonNegative = 0.1
    """β₂, the weight of the BC penalty in the critic's target."""

    def stages(self) -> Stage:
        extra_settings = "actor_lr", "policy_noise", "noise_clip", "actor_beta", "critic_beta"
        return self.stage(
            "rebrac",
            "offsweep.algorithms.rebrac:build_rebrac_learner",
            uses=[*CRITIC_SETTINGS, *extra_settings],
            metrics=[*CRITIC_METRICS, "actor_loss", "bc_loss"],
            matmuls_per_step=12.5,
        )


class CQL(Bootstrapping):
    hidden: HiddenSizes = THREE_LAYERS
    actor_lr: Positive = 1e-4
    conservative_weight: NonNegative = 5.0
    action_samples: SmallCount = 10
    """The number of actions that the penalty draws from each of its three distributions."""
    warmup_steps: NonNegativeInt | None = None
    """The number of initial steps in which the actor maximises the dataset's likelihood, not Q."""

    def stages(self) -> Stage:
        default_warmup_steps = round(CQL_WARMUP_FRACTION * self.steps)
        warmup_steps = default_warmup_steps if self.warmup_steps is None else self.warmup_steps
        return self.stage(
            "cql",
            "offsweep.algorithms.cql:build_cql_learner",
            uses=[*ACTOR_CRITIC_SETTINGS, "conservative_weight", "action_samples"],
            warmup_steps=float(warmup_steps),  # a float can change without a recompilation
            metrics=SAC_METRICS,
            matmuls_per_step=17 + 18 * self.action_samples,
        )


class EDAC(Bootstrapping):
    hidden: HiddenSizes = THREE_LAYERS
    members: Annotated[Count, Field(ge=2, le=1000)] = 10
    """The number of critics."""
    eta: NonNegative = 1.0
    """η, the weight of the similarity of the critics' action gradients. With 0, this is SAC-N."""

    def stages(self) -> Stage:
        return self.stage(
            "edac",
            "offsweep.algorithms.edac:build_edac_learner",
            uses=[*ACTOR_CRITIC_SETTINGS, "members", "eta"],
            metrics=SAC_METRICS,
            matmuls_per_step=4 + 7 * self.members,
        )


class AWAC(Bootstrapping):
    hidden: HiddenSizes = THREE_LAYERS
    temperature: Positive = 2.0
    max_weight: Positive = 100.0

    def stages(self) -> Stage:
        return self.stage(
            "awac",
            "offsweep.algorithms.awac:build_awac_learner",
            uses=[*ACTOR_CRITIC_SETTINGS, "temperature", "max_weight"],
            metrics=[*CRITIC_METRICS, "actor_loss", "weight"],
            matmuls_per_step=16,
        )


class PercentBC(Algorithm):
    actor_lr: Positive = 3e-4
    fraction: Annotated[Positive, Field(le=1)] = 0.1
    """The fraction of the episodes to train on."""

    def stages(self) -> Stage:
        return self.stage(
            "percent_bc",
            "offsweep.algorithms.percent_bc:build_percent_bc_learner",
            uses=["actor_lr", "fraction"],
            clone_loss="squared",
            imitation_only=True,
            metrics=["clone_loss"],
            matmuls_per_step=3,
        )
