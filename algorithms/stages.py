"""How an algorithm declares its settings and stages. Planning imports this without torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from offsweep.algorithms.errors import DefinitionError
from offsweep.algorithms.field_types import (
    Activation,
    BatchSize,
    Count,
    FiniteFloat,
    HiddenSizes,
    LayerNormScope,
    NonNegativeInt,
    Positive,
    Precision,
    RewardScale,
    Schedule,
)

HISTORY_SETTING = "observation_history"
"""A dataset's `history`, which is added to its stages' settings if it is more than 1."""

OPTIONAL_SETTING_DEFAULTS: Mapping[str, Any] = {
    "precision": "fp32",
    "layer_norm": False,
    "activation": "relu",
    "lr_schedule": "constant",
    "reward_scale": 1.0,
    "reward_shift": 0.0,
}
"""A stage's settings, and so its key, omit each of these while it has this value."""
MAX_SNAPSHOTS = 1000
REWARD_SETTINGS = "reward_scale", "reward_shift"
RESERVED_NAMES = {*OPTIONAL_SETTING_DEFAULTS, "step"} - {"precision"}
"""offsweep applies these itself, so an algorithm cannot have its own settings of these names."""


@dataclass(frozen=True)
class Stage:
    """One training job. Equal stages with the same dataset and seed are computed once."""

    name: str
    learner: str
    """The `module:function` path of a function that builds a `Learner` from a `Task`."""
    version: int
    """Incremented whenever the stage's numerical results change."""
    settings: Mapping[str, Any]
    """Every setting that the learner receives. It has `snapshots` only if `policy` was true in
    `Algorithm.stage`."""
    metrics: Sequence[str]
    """The column names of its training log."""
    parents: Sequence["Stage"]
    matmuls_per_step: float
    """Hidden-layer matrix multiplications per step, for scheduling and resource estimates."""
    needs_log_probs: bool = False

    def get_lineage(self) -> list["Stage"]:
        """Return this stage's ancestors, parents before children, followed by the stage itself."""
        ancestors = [ancestor for parent in self.parents for ancestor in parent.get_lineage()]
        return [*ancestors, self]


class Algorithm(BaseModel, ABC):
    """The base class of all algorithms.

    Its fields are the settings that a spec can set, and `stages` declares what to train.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    is_clone: ClassVar[bool] = False
    """Whether this is pure behaviour cloning. A report flags runs that score below it."""
    ablation: ClassVar[Mapping[str, Any]] = {}
    """The setting values that turn off what this algorithm adds to its predecessor, such as
    `beta: 0` for `phased_gp`. `tune` uses them as its baseline."""

    steps: Count = 1_000_000
    batch_size: BatchSize = 256
    hidden: HiddenSizes = (256, 256)
    activation: Activation = "relu"
    layer_norm: LayerNormScope = False
    lr_schedule: Schedule = "constant"
    """`cosine` decays every float setting whose name ends in `_lr` to zero, over the stage."""
    reward_scale: RewardScale = 1.0
    reward_shift: FiniteFloat = 0.0
    """Training sees reward · `reward_scale` + `reward_shift`. Scores use the original rewards."""
    normalise: bool = True
    """Whether to standardise observations, dividing by their std plus `std_epsilon`."""
    std_epsilon: Positive = 1e-3
    snapshots: Annotated[NonNegativeInt, Field(le=MAX_SNAPSHOTS)] = 20
    """The number of evenly spaced copies of the actor to save, for the learning curve."""
    compile: bool | Literal["always"] = True
    """True compiles a stage that is long enough to repay it."""
    precision: Precision | Literal["auto"] = "fp32"
    """Planning replaces `auto` with the fastest precision that the hardware has."""

    @abstractmethod
    def stages(self) -> Stage:
        """Return the final stage, whose actor is the policy. All others are its ancestors."""

    def get_caveats(self) -> list[str]:
        """Return warnings about these settings, for the report."""
        return []

    def stage(
        self,
        name: str,
        learner: str,
        *,
        uses: Sequence[str] = (),
        metrics: Sequence[str] = (),
        parents: Sequence[Stage] = (),
        policy: bool = True,
        version: int = 1,
        matmuls_per_step: float = 10,
        needs_log_probs: bool = False,
        imitation_only: bool = False,
        **fixed_settings: Any,
    ) -> Stage:
        """Declare a training stage.

        Args:
            name: The stage's name, under which its children find it in `Task.parents`.
            learner: The `module:function` path of a function from a `Task` to a `Learner`.
            uses: The settings that the learner receives, in addition to `Algorithm`'s fields.
            metrics: The names of the scalars that its updates log.
            parents: The stages whose final states it reads.
            policy: Whether to save the state entry `actor` as a policy that can be evaluated.
            version: The version of the stage's numerical results.
            matmuls_per_step: Hidden-layer matrix multiplications per step, for cost estimates.
            needs_log_probs: If true, planning rejects a dataset without action log-probabilities.
            imitation_only: If true, the stage has no critic and gets the original rewards, so
                runs that differ only in `layer_norm: critic` or a reward setting share it.
            **fixed_settings: Additional settings, which override fields of the same name.

        Returns:
            The stage, to return from `stages` or to pass in another stage's `parents`.

        Raises:
            AttributeError: If a name in `uses` is not an attribute of this algorithm.
            DefinitionError: If a name in `uses` is reserved.
        """
        if reserved_names := RESERVED_NAMES.intersection(uses):
            raise DefinitionError(
                f"the stage {name} lists {min(reserved_names)} in `uses`, but offsweep applies a "
                "setting of that name itself; remove it from `uses`, or rename your own setting"
            )
        common_names = [field for field in Algorithm.model_fields if policy or field != "snapshots"]
        settings = {field: getattr(self, field) for field in [*common_names, *uses]}
        settings |= fixed_settings
        if imitation_only:
            settings |= {key: OPTIONAL_SETTING_DEFAULTS[key] for key in REWARD_SETTINGS}
            settings["layer_norm"] = settings["layer_norm"] in (True, "actor")
        for key, default in OPTIONAL_SETTING_DEFAULTS.items():
            if settings[key] == default:
                del settings[key]
        return Stage(
            name, learner, version, settings, metrics, parents, matmuls_per_step, needs_log_probs
        )
