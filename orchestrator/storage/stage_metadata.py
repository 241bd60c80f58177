"""The types of a commit record's `identity` and `facts` (the metadata of its result).

Their field names are stored as JSON keys.
"""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic rejects typing.TypedDict before Python 3.12


class StageIdentity(TypedDict):
    """The content that a stage's key is the hash of. It is stored in the commit record."""

    stage: str
    """Identifies the stage's function: a built-in id, or a user's `module:function`."""
    name: str
    """The stage's name within a run, such as `critic`."""
    code: str
    """The code version, such as `v1`, or `v1+HASH` with a fingerprint of the source."""
    settings: dict[str, Any]
    parents: dict[str, str]
    """Maps each parent's role, such as `dataset`, to the parent's stage key."""
    seed: int | None


class DatasetMetadata(TypedDict):
    """The `facts` of a dataset's stage. `transitions` and `episodes` are counts."""

    transitions: int
    episodes: int
    terminals: int
    """The number of episodes that end in a terminal state."""
    timeouts: int
    """The number of episodes that do not end in a terminal state."""
    last_episode_unfinished: bool
    mean_return: float
    observation_size: int
    action_size: int
    observation_columns: list[str]
    action_columns: list[str]
    has_log_probs: bool


class TrainingSetup(TypedDict):
    """How a training stage was executed."""

    mode: Literal["compiled", "eager"]
    threads: int
    gpu: NotRequired[str]
    population: int
    """The number of stages that were trained together as one vectorised batch."""


class DivergedTrainingMetadata(TrainingSetup):
    """The `facts` of a training stage that diverged. A finished stage has these fields too."""

    resumed_from: int
    """The step of the checkpoint or the shorter stage that the attempt started from, or 0."""


class TrainingMetadata(DivergedTrainingMetadata):
    """The `facts` of a training stage that finished."""

    steps: int
    reads_steps: NotRequired[bool]
    """Whether the learner read the setting `steps`."""
    snapshots: list[int]
    """The steps at which the policy was saved."""
    networks: list[str]
    """The names of the networks in the weights file."""
    architectures: NotRequired[dict[str, str]]
    """Network name → its architecture as JSON, for each network that is not a ReLU MLP."""


class IdentifiabilityMetadata(TypedDict):
    """The `facts` of the identifiability test. Each list has one value per action component."""

    disagreement: list[float]
    """See `identifiability.compute_jacobian_disagreement`."""
    action_std: list[float]
    action_range: list[float]
    """These two are in the action's own units. The range is that of its bounds."""
    obs_error: float
    reward_error: float
    """The ensemble's mean absolute errors on held-out rows, in standard deviations."""


class JacobianMetadata(TypedDict):
    """The `facts` of the comparison of an ensemble's Jacobian with the simulator's."""

    jacobian_error: list[float]
    jacobian_cosine: list[float]
    """Per action component, the median over states of the relative error, and of the cosine."""
    model_jacobian: list[list[float]]
    true_jacobian: list[list[float]]
    """The means over states, in standardised units, with shape (obs_dim, action_dim)."""
