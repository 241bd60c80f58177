"""The baseline algorithms' settings and stage declarations."""

from typing import Annotated, Any, Literal

from pydantic import Field

from offsweep.algorithms.bootstrapping import (
    CRITIC_SETTINGS,
    Bootstrapping,
    DelayedTargetAlgorithm,
    DiscountedAlgorithm,
    SmoothedTargetAlgorithm,
)
from offsweep.algorithms.field_types import (
    Count,
    NonNegative,
    Positive,
    RewardScale,
    Schedule,
    UnitInterval,
)
from offsweep.algorithms.stages import Algorithm, Stage

VALUE_SEGMENT_LENGTH = 16  # the maximum number of steps in a λ-return, while V is fitted
CRITIC_METRICS = ["td_loss", "q"]
BC_METRICS = ["spread", "weight"]  # the Gaussian policy's mean std, and the mean sample weight

SmallCount = Annotated[Count, Field(le=100)]
SegmentLength = Annotated[Count, Field(le=10_000)]
"""The type of the setting `stretch`: the maximum number of steps in an n-step segment."""


def declare_behaviour_stage(algorithm: DiscountedAlgorithm) -> Stage:
    """Declare the fit of a Gaussian to the behaviour policy. A run does not evaluate this fit."""
    learner = "offsweep.algorithms.gaussian:build_behaviour_learner"
    return algorithm.stage(
        "behaviour",
        learner,
        policy=False,
        imitation_only=True,
        uses=["actor_lr"],
        metrics=BC_METRICS,
        matmuls_per_step=3,
    )


class TDLambdaAlgorithm(DiscountedAlgorithm):
    """An algorithm that fits the behaviour policy's V by TD(λ) in a parent stage."""

    td_lambda: UnitInterval = 0.95

    def declare_value_stage(self) -> Stage:
        return self.stage(
            "value",
            "offsweep.algorithms.values:build_value_learner",
            policy=False,
            uses=["critic_lr", "gamma", "td_lambda"],
            stretch=VALUE_SEGMENT_LENGTH,
            batch_size=max(1, self.batch_size // VALUE_SEGMENT_LENGTH),  # in segments
            metrics=["value_loss", "v"],
            matmuls_per_step=3 * VALUE_SEGMENT_LENGTH,
        )


class AWR(TDLambdaAlgorithm):
    temperature: Positive = 1.0
    max_weight: Positive = 20.0

    def stages(self) -> Stage:
        return self.stage(
            "awr",
            "offsweep.algorithms.awr:build_actor_learner",
            parents=[self.declare_value_stage()],
            uses=["actor_lr", "gamma", "td_lambda", "temperature", "max_weight"],
            metrics=BC_METRICS,
            matmuls_per_step=3,
        )


class IQL(Bootstrapping):
    expectile: Annotated[Positive, Field(lt=1)] = 0.7
    temperature: Positive = 1 / 3
    max_weight: Positive = 100.0
    reward_scale: RewardScale = "return_range"
    lr_schedule: Schedule = "cosine"
    """As in the authors' code, it applies only to the actor."""

    def stages(self) -> Stage:
        expectile_stage = self.stage(
            "expectiles",
            "offsweep.algorithms.iql:build_expectile_learner",
            policy=False,
            uses=["critic_lr", "gamma", "tau", "expectile"],
            lr_schedule="constant",
            metrics=["value_loss", *CRITIC_METRICS],
            matmuls_per_step=12,
        )
        return self.stage(
            "iql",
            "offsweep.algorithms.iql:build_actor_learner",
            parents=[expectile_stage],
            uses=["actor_lr", "temperature", "max_weight"],
            metrics=BC_METRICS,
            matmuls_per_step=3,
        )


class Divergence(DelayedTargetAlgorithm):
    f: Literal["kl", "chi2", "tv"] = "kl"
    """The f-divergence: Kullback–Leibler, χ² or total variation."""
    apply_as: Literal["constraint", "penalty"] = "constraint"
    epsilon: Positive | None = None
    """A constraint's limit on the divergence. None selects the default for `f`."""
    dual_lr: Positive = 0.01
    """The learning rate of a constraint's log Lagrange multiplier."""
    weight: Positive | None = None
    """A penalty's coefficient. None selects the default for `f`."""
    tv_barrier: bool = True
    """Whether total variation gets a quadratic term beyond one standard deviation."""

    def stages(self) -> Stage:
        # Total variation saturates at 1, so it needs a tighter constraint and a larger penalty.
        default_epsilon, default_weight = (0.2, 3.0) if self.f == "tv" else (0.5, 0.3)
        metrics = [*CRITIC_METRICS, "divergence"]
        regulariser_settings: dict[str, Any]
        if self.apply_as == "penalty":
            regulariser_settings = {"weight": self.weight or default_weight}
        else:
            epsilon = self.epsilon or default_epsilon
            regulariser_settings = {"epsilon": epsilon, "dual_lr": self.dual_lr}
            metrics.append("multiplier")
        return self.stage(
            "divergence",
            "offsweep.algorithms.divergence:build_divergence_learner",
            parents=[declare_behaviour_stage(self)],
            uses=[*CRITIC_SETTINGS, "actor_lr"],
            f="tv_barrier" if self.f == "tv" and self.tv_barrier else self.f,
            metrics=metrics,
            matmuls_per_step=12,
            **regulariser_settings,
        )


class ABM(DelayedTargetAlgorithm):
    epsilon: Positive = 0.5
    dual_lr: Positive = 0.01
    stretch: SegmentLength = 5

    def stages(self) -> Stage:
        return self.stage(
            "abm",
            "offsweep.algorithms.abm:build_abm_learner",
            parents=[declare_behaviour_stage(self)],
            uses=[*CRITIC_SETTINGS, "actor_lr", "epsilon", "dual_lr", "stretch"],
            f="kl",
            metrics=[*CRITIC_METRICS, "divergence", "multiplier", *BC_METRICS],
            matmuls_per_step=15.5,
        )


class BEAR(Bootstrapping):
    actor_lr: Positive = 1e-4
    vae_lr: Positive = 3e-4
    dual_lr: Positive = 1e-3
    epsilon: Positive = 0.05
    kernel_width: Positive = 20.0
    pessimism: UnitInterval = 0.75
    """The critic's target uses pessimism · min Q + (1 − pessimism) · max Q, over the critics."""
    target_samples: SmallCount = 10
    mmd_samples: SmallCount = 4

    def stages(self) -> Stage:
        learner = "offsweep.algorithms.vae:build_vae_learner"
        vae_stage = self.stage(
            "vae",
            learner,
            policy=False,
            imitation_only=True,
            uses=["vae_lr"],
            metrics=["vae_loss"],
            matmuls_per_step=6,
        )
        extra_settings = "epsilon", "kernel_width", "pessimism", "target_samples", "mmd_samples"
        return self.stage(
            "bear",
            "offsweep.algorithms.bear:build_bear_learner",
            parents=[vae_stage],
            uses=["actor_lr", "critic_lr", "dual_lr", "gamma", "tau", *extra_settings],
            metrics=[*CRITIC_METRICS, "mmd", "multiplier"],
            matmuls_per_step=14 + 2 * self.target_samples + self.mmd_samples,
        )


class Ensemble(SmoothedTargetAlgorithm):
    members: Annotated[SmallCount, Field(ge=2)] = 10
    """The number of critics."""
    caution: Literal["std", "worst"] = "std"
    """How the critics' Q-values are combined: `std` is mean − k · std, `worst` the minimum."""
    k: NonNegative = 2.0
    alpha: NonNegative | None = 2.5
    """The weight of Q against a BC term, as in TD3+BC. None removes the BC term."""

    def stages(self) -> Stage:
        extra_settings = ["members", "caution"]
        if self.caution == "std":
            extra_settings.append("k")
        if self.alpha is not None:
            extra_settings.append("alpha")
        return self.stage(
            "ensemble",
            "offsweep.algorithms.ensemble:build_ensemble_learner",
            uses=[*CRITIC_SETTINGS, "actor_lr", "policy_noise", "noise_clip", *extra_settings],
            metrics=[*CRITIC_METRICS, "actor_loss"],
            matmuls_per_step=2.5 + 5 * self.members,
        )


class PolicyGradientAlgorithm(Algorithm):
    gradient_lr: Positive = 3e-5
    kl_weight: NonNegative = 0.3
    """The weight of a penalty on KL(π ‖ the fitted behaviour policy), in units of reward."""

    @property
    def policy_gradient_settings(self) -> list[str]:
        # A stage's key omits `kl_weight` if it is 0.
        return ["gradient_lr", "kl_weight"] if self.kl_weight else ["gradient_lr"]


class WeightedPG(PolicyGradientAlgorithm, TDLambdaAlgorithm):
    stretch: SegmentLength = 8
    max_weight: Positive = 20.0

    def stages(self) -> Stage:
        return self.stage(
            "pg_weighted",
            "offsweep.algorithms.policy_gradient:build_weighted_learner",
            parents=[declare_behaviour_stage(self), self.declare_value_stage()],
            uses=[*self.policy_gradient_settings, "gamma", "stretch", "max_weight"],
            batch_size=max(1, self.batch_size // self.stretch),  # in segments
            needs_log_probs=True,
            metrics=["gain", "weight"],  # the objective, and the mean importance weight
            matmuls_per_step=4 * self.stretch,
        )


class ApproximatePG(PolicyGradientAlgorithm, DelayedTargetAlgorithm):
    def stages(self) -> Stage:
        return self.stage(
            "pg_approximate",
            "offsweep.algorithms.policy_gradient:build_approximate_learner",
            parents=[declare_behaviour_stage(self)],
            uses=[*CRITIC_SETTINGS, *self.policy_gradient_settings],
            metrics=CRITIC_METRICS,
            matmuls_per_step=11.5,
        )
