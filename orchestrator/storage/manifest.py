"""A sweep's manifest: its datasets and runs, sufficient for a report without the spec or code."""

import re
from collections.abc import Collection, Iterable
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from offsweep.algorithms.field_types import Precision
from offsweep.algorithms.stages import HISTORY_SETTING
from offsweep.core.observations import ObservationLayout, list_default_names
from offsweep.core.reference_scores import ReferenceReturns, ReferenceSource
from offsweep.storage.record_history import HistoryRecord

SeedRole = Literal["sweep", "selection", "confirmation"]
"""The purpose of a run's seed.

`tune` selects hyperparameters with `selection` seeds, whose scores are never reported as results,
and then evaluates the selected ones with new `confirmation` seeds. Any other run's role is `sweep`.
"""


class DatasetRecord(BaseModel, frozen=True):
    """One dataset of a sweep."""

    name: str
    group: str
    """The label by which a report groups datasets, such as the quality level `medium`."""
    key: str
    """The key of the stage that produces the dataset."""
    environment: str | None
    """The display name of the evaluation environment, or None if the dataset has none."""
    reference: ReferenceReturns | None
    """The returns of a random and an expert policy, which have the scores 0 and 100."""
    reference_source: ReferenceSource | None = None
    """None if `reference` is None, and in manifests written by offsweep 0.3.1."""
    observation_columns: list[str] = []
    action_columns: list[str] = []
    observation_layout: ObservationLayout = ()
    history: int = 1
    success_rate: float | None = None
    incomparable_return_reason: str | None = None
    """Why the dataset's own return cannot be compared with a policy's, if it cannot."""
    notes: list[str] = []
    """Messages about the data that was omitted and the assumptions made when loading the file."""

    @property
    def stage_settings(self) -> dict[str, int]:
        """The settings that tell a stage how the observations are structured."""
        return {HISTORY_SETTING: self.history} if self.history > 1 else {}

    def get_observation_names(self, obs_dim: int) -> list[str]:
        return self.observation_columns or list_default_names("observations", obs_dim)

    def get_action_names(self, action_dim: int) -> list[str]:
        return self.action_columns or list_default_names("actions", action_dim)


class Run(BaseModel, frozen=True):
    """One configuration (an algorithm with fixed settings) on one dataset with one seed."""

    id: str
    algorithm: str
    """The configuration's label, such as `phased(alpha=0.25)`."""
    entry: str
    """The configuration's key under `algorithms` in the spec."""
    use: str
    """The algorithm's name or import path: the spec's `use` value."""
    is_clone: bool
    """Whether the algorithm is behaviour cloning."""
    settings: dict[str, Any]
    recipe: str
    """A hash of its stages' code and settings, equal for runs that differ only in their seed."""
    dataset: str
    """The `name` of a `DatasetRecord`."""
    seed: int
    role: SeedRole
    policy: str
    """The key of the stage that trains the run's final policy."""
    stages: dict[str, str]
    """Stage name → stage key, with parents first."""

    @property
    def is_selection(self) -> bool:
        """Whether `tune` used this run to select hyperparameters, so that it is not a result."""
        return self.role == "selection"

    @property
    def title(self) -> str:
        return f"{self.algorithm}, {self.dataset}, seed {self.seed}"


def abbreviate_labels(labels: Collection[str], runs: Iterable[Run]) -> list[str]:
    """Return `labels` in the order of `runs`. A whole grid is replaced by its entry."""
    labels_by_entry: dict[str, dict[str, None]] = {}
    for run in runs:
        labels_by_entry.setdefault(run.entry, {})[run.algorithm] = None
    names = []
    for entry, entry_labels in labels_by_entry.items():
        included = [label for label in entry_labels if label in labels]
        names += [entry] if len(included) == len(entry_labels) > 1 else included
    return names


class SearchRecord(BaseModel, frozen=True):
    """The result of a `tune` search: the configurations that its confirmation runs compare."""

    id: str
    winner: str
    """The label of the selected configuration."""
    rivals: list[str]
    """The labels of the configurations that `winner` is compared with."""
    per_dataset: bool
    """Whether settings were selected separately for each dataset."""
    choices: list[str]
    """The selected settings, as text from `format_choice`. One per dataset if `per_dataset`."""
    selection_episodes: int
    """The number of simulator episodes that selection used."""
    confirmation_episodes: int
    """The number of simulator episodes that confirmation used."""
    winning_spec: dict[str, Any]
    """The spec of `winner`. Its relative paths are relative to the original spec's directory."""
    spec_directories: list[str] = []
    """Paths of the original spec's directory: relative to the store (if local), and absolute.

    Empty in manifests written by offsweep 0.3.1.
    """
    by_fqe: bool = False
    """Whether candidates were ranked by fitted Q evaluation rather than in a simulator."""
    by_model_rollout: bool = False
    """Whether they were ranked by the estimator `model_rollout`."""

    @staticmethod
    def format_choice(label: str, candidate_count: int, dataset: str | None) -> str:
        """Return an item of `choices`. `dataset` is None if the choice applies to all datasets."""
        dataset_suffix = f", on {dataset}" if dataset else ""
        return f"{label}, the best of {candidate_count}{dataset_suffix}"

    def get_choice(self, dataset: str) -> str:
        """Return the item of `choices` that applies to `dataset`."""
        if not self.per_dataset:
            return self.choices[0]
        pattern = re.compile(rf", the best of \d+, on {re.escape(dataset)}\Z")
        return next(filter(pattern.search, self.choices))


class Manifest(HistoryRecord, frozen=True):
    """The datasets and runs that one `sweep` or `tune` command requested."""

    directory_name: ClassVar[str] = "sweeps"
    command: ClassVar[str] = "`sweep` or `tune`"

    name: str
    spec: dict[str, Any]
    datasets: list[DatasetRecord]
    runs: list[Run]
    caveats: list[str]
    """The algorithms' warnings about their settings, for the report."""
    caveat_algorithms: dict[str, list[str]] = Field(default_factory=dict)
    """Caveat → the labels or entries that it is about. Empty if written before offsweep 0.8."""
    display_names: dict[str, str] = Field(default_factory=dict)
    """A key under `algorithms` → its `display_name`, if it has one."""
    search: SearchRecord | None = None
    auto_precision: Precision | None = None
    """What `precision: auto` stands for, if the spec uses it."""

    def get_dataset(self, name: str) -> DatasetRecord:
        [dataset] = [dataset for dataset in self.datasets if dataset.name == name]
        return dataset
