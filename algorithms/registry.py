"""The built-in algorithms by name, and the settings and stages of TD3+BC's family."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from offsweep.algorithms import baselines, d4rl_baselines
from offsweep.algorithms.bootstrapping import (
    CRITIC_SETTINGS,
    DelayedTargetAlgorithm,
    SmoothedTargetAlgorithm,
)
from offsweep.algorithms.dynamics_settings import (
    DYNAMICS_METRICS,
    MATMULS_PER_MEMBER,
    MAX_DISAGREEMENT,
    TRUST_RADIUS,
    DynamicsSettings,
)
from offsweep.algorithms.field_types import (
    Count,
    LayerNormScope,
    NonNegative,
    Positive,
    UnitInterval,
)
from offsweep.algorithms.stages import Algorithm, Stage

ACTOR_SETTINGS = ("actor_lr", "alpha", "actor_loss")
MODEL_BASED_SETTINGS = (
    *("trust_radius", "max_disagreement", "uncertainty_weight", "termination_weight"),
    *("policy_noise", "gamma", "gae_lambda", "policy_lr", "value_lr"),
)
MODEL_BASED_METRICS = (
    *("model_reward", "uncertainty", "terminal_rate", "outside_rate", "value_loss", "deviation"),
)
DEFAULT_MODEL_BASED_STEPS = 8000


class BCRegularisedAlgorithm(DelayedTargetAlgorithm):
    """An algorithm whose actor minimises the TD3+BC loss."""

    alpha: NonNegative = 2.5
    """The weight of Q against the BC term in the actor's loss."""
    actor_loss: Literal["reference", "printed"] = "reference"
    """`reference` follows the TD3+BC authors' code, and `printed` the paper's equations."""


class TD3BC(BCRegularisedAlgorithm, SmoothedTargetAlgorithm):
    def stages(self) -> Stage:
        return self.stage(
            "td3_bc",
            "offsweep.algorithms.td3_bc:build_td3_bc_learner",
            version=1,
            uses=[*ACTOR_SETTINGS, *CRITIC_SETTINGS, "policy_noise", "noise_clip"],
            metrics=["td_loss", "q", "actor_loss", "bc_loss"],
            matmuls_per_step=11.5,
        )


class BC(Algorithm):
    # In stage and setting names, `clone` is the BC policy.
    is_clone = True

    actor_lr: Positive = 3e-4
    clone_loss: Literal["squared", "norm"] = "squared"
    clone_averaging: bool | None = None
    """Whether the BC policy is a moving average of Adam's iterates.
    None means true, unless `clone_loss` is `norm`."""
    clone_steps: Count | None = None

    def stages(self) -> Stage:
        # In store format 1, a stage key omits `clone_loss` and `clone_averaging` if they have the
        # paper's values, `norm` and false.
        is_squared = self.clone_loss == "squared"
        non_paper_settings: dict[str, Any] = {"clone_loss": "squared"} if is_squared else {}
        if self.clone_averaging or (self.clone_averaging is None and is_squared):
            non_paper_settings["clone_averaging"] = True
        return self.stage(
            "clone",
            "offsweep.algorithms.phased:build_bc_learner",
            version=1,
            uses=["actor_lr"],
            steps=self.clone_steps or self.steps,
            imitation_only=True,
            metrics=["clone_loss"],
            matmuls_per_step=3,
            **non_paper_settings,
        )


class Phased(BCRegularisedAlgorithm, BC):
    """TD3+BC-Phased. It inherits from `BC` for its first stage and that stage's settings."""

    is_clone = False

    actor_init: Literal["clone", "random"] = "clone"
    critic_steps: Count | None = None
    actor_steps: Count | None = None

    @property
    def target_update_schedule(self) -> tuple[int, int]:
        return self.critic_steps or self.steps, self.target_every

    def stages(self) -> Stage:
        return self.declare_phases(beta=0.0)

    def declare_phases(self, beta: float) -> Stage:
        bc_stage = super().stages()  # `BC.stages`
        critic_stage = self.stage(
            "critic",
            "offsweep.algorithms.phased:build_critic_learner",
            version=1,
            parents=[bc_stage],
            policy=False,
            uses=CRITIC_SETTINGS,
            beta=beta,
            steps=self.target_update_schedule[0],
            metrics=["td_loss", "q", "penalty"],
            matmuls_per_step=8,
        )
        return self.stage(
            "actor",
            "offsweep.algorithms.phased:build_actor_learner",
            version=1,
            parents=[bc_stage, critic_stage],
            uses=[*ACTOR_SETTINGS, "actor_init"],
            steps=self.actor_steps or max(1, self.steps // 2),
            metrics=["actor_loss", "bc_loss"],
            matmuls_per_step=5,
        )


class PhasedGP(Phased):
    ablation: ClassVar = {"beta": 0.0}

    beta: NonNegative = 0.1
    """The weight of the critic's gradient penalty, the `gp` in `phased_gp`."""

    def stages(self) -> Stage:
        return self.declare_phases(self.beta)


class ModelBased(DynamicsSettings, BC):
    """Improves the BC policy inside a dynamics ensemble, as far as the dataset supports."""

    is_clone = False
    ablation: ClassVar = {"trust_radius": 0.0}

    trust_radius: NonNegative = TRUST_RADIUS
    """The RMS deviation from the BC policy, in standard deviations of the dataset's action, if
    that action's effect is perfectly identified."""
    max_disagreement: Positive = MAX_DISAGREEMENT
    uncertainty_weight: NonNegative = 1.0
    termination_weight: NonNegative = 4.0
    """Multiplies the value that a termination loses, since γ discounts most of an episode."""
    policy_noise: Positive = 1.0
    gamma: Annotated[UnitInterval, Field(lt=1)] = 0.995
    gae_lambda: UnitInterval = 0.92
    policy_lr: Positive = 1.5e-3
    value_lr: Positive = 7e-3
    actor_steps: Count | None = None

    @field_validator("layer_norm")
    @classmethod
    def _check_layer_norm(cls, scope: LayerNormScope) -> LayerNormScope:
        if scope:
            raise ValueError("should be false, since model_based's networks have no LayerNorm")
        return scope

    def stages(self) -> Stage:
        dynamics_stage = self.stage(
            "dynamics",
            "offsweep.algorithms.dynamics:build_dynamics_learner",
            version=1,
            policy=False,
            imitation_only=True,
            metrics=DYNAMICS_METRICS,
            matmuls_per_step=MATMULS_PER_MEMBER * self.dynamics_members,
            **self.get_dynamics_stage_settings(self.steps),
        )
        return self.stage(
            "model_based",
            "offsweep.algorithms.model_based:build_model_based_learner",
            version=1,
            parents=[super().stages(), dynamics_stage],
            uses=MODEL_BASED_SETTINGS,
            steps=self.actor_steps or min(self.steps, DEFAULT_MODEL_BASED_STEPS),
            lr_schedule="cosine",
            metrics=MODEL_BASED_METRICS,
            matmuls_per_step=8,
        )


BUILT_IN_ALGORITHMS: dict[str, type[Algorithm]] = {
    "bc": BC,
    "td3_bc": TD3BC,
    "phased": Phased,
    "phased_gp": PhasedGP,
    "model_based": ModelBased,
    "divergence": baselines.Divergence,
    "awr": baselines.AWR,
    "abm": baselines.ABM,
    "bear": baselines.BEAR,
    "ensemble": baselines.Ensemble,
    "pg_weighted": baselines.WeightedPG,
    "pg_approximate": baselines.ApproximatePG,
    "iql": baselines.IQL,
    "rebrac": d4rl_baselines.ReBRAC,
    "cql": d4rl_baselines.CQL,
    "edac": d4rl_baselines.EDAC,
    "awac": d4rl_baselines.AWAC,
    "percent_bc": d4rl_baselines.PercentBC,
}
