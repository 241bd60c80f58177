"""The stored record of a `diagnose` command. Its field names are part of the store's format."""

from typing import Any, ClassVar

from pydantic import BaseModel, Field

from offsweep.storage.record_history import HistoryRecord


class CriticRecord(BaseModel, frozen=True):
    """A critic's training stage, and the stages that measure it."""

    key: str
    """The key of the stage that trained the critic."""
    label: str
    """That stage's name, with the settings that vary in the sweep: `critic(beta=1.0)`."""
    dataset: str
    seed: int
    settings: dict[str, Any]
    stages: dict[str, str]
    """Measurement name → stage key. The names are:

    - `logging`: the behaviour policy's action noise.
    - `survey`: the critic's gradient statistics.
    - `held out`: the held-out TD errors of the action ablation.
    - `refit`: the cosine similarity of ∇ₐQ with that of a critic retrained on fewer episodes.
    - `probe`: the simulated returns of perturbed actions.
    - `truth`: the rank correlation between the changes in Q and the changes in those returns.
    """
    left_out: list[str]
    """One sentence for each measurement that could not be planned."""


class DiagnosisRecord(HistoryRecord, frozen=True):
    """The stages that `diagnose` planned for a sweep."""

    directory_name: ClassVar[str] = "diagnoses"
    command: ClassVar[str] = "`diagnose`"

    critics: list[CriticRecord]
    strays: dict[str, str]
    """Run id → the key of the stage that measures its policy's action RMSE."""
    notes: list[str]
    identifiability: dict[str, dict[str, str]] = Field(default_factory=dict)
    """Dataset name → the keys of its stages `dynamics`, `identifiability` and, if it has a
    simulator, `jacobian`."""
