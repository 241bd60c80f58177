"""A stage with its inputs: the unit that is keyed, executed and stored."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from offsweep.planning.module_index import DataFile
from offsweep.storage.stage_metadata import StageIdentity

if TYPE_CHECKING:  # slow to import, and most users of this module read no dataset
    from offsweep.data.collection.rollout import RolloutConfig
    from offsweep.data.dataset_source import DatasetSource

StageKind = Literal["collect", "import", "train", "evaluate", "measure"]
"""Selects the runner. A `measure` stage is run by the function registered for its stage id."""


def hash_json(content: Any) -> str:
    """Return the first 96 bits of the SHA-256 of a JSON value, in hexadecimal."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class CodeVersion:
    """Identifies the code that computes a stage. Its string form is part of the stage's key."""

    stage_id: str
    """A built-in stage's stable id, or a user's `module:function`."""
    version: int
    content_hash: str = ""
    """The hash of what `version` does not cover, or "" if there is nothing: a user's source and
    data files, a retrained learner's version, and built-in source edited since `make seal`."""
    import_paths: tuple[str, ...] = ()
    """The import paths of the source that determines the stage's result."""
    fingerprint: str = ""
    """The hash of that source at planning time. A worker checks that its own source matches."""
    referenced_files: Mapping[DataFile, str | None] = field(default_factory=dict, hash=False)
    """The hash of each file that the source or the settings name. A worker checks these too."""

    def __str__(self) -> str:
        return f"v{self.version}+{self.content_hash}" if self.content_hash else f"v{self.version}"


class Dimensions(NamedTuple):
    obs_dim: int
    action_dim: int


@dataclass(frozen=True)
class CollectionDetails:
    rollout_config: "RolloutConfig"


@dataclass(frozen=True)
class ImportDetails:
    source: "DatasetSource | None"
    """None outside the process that planned the stage: the others read the data from the store."""


@dataclass(frozen=True)
class TrainingDetails:
    metric_names: Sequence[str]
    """The columns of the training log, after `step`."""
    dimensions: Dimensions | None = None
    """If set, the stage can be vectorised with stages on other datasets of these dimensions."""
    continuation_key: str = ""
    """Equal for stages that differ only in their length. Empty if the stage is never continued."""


@dataclass(frozen=True)
class StageNode:
    kind: StageKind
    name: str
    code: CodeVersion
    settings: Mapping[str, Any]
    parents: Mapping[str, str] = field(default_factory=dict)
    """Role, such as `dataset` or `policy` → the parent stage's key."""
    seed: int | None = None

    # The remaining fields are not part of the key.
    title: str = ""
    estimated_seconds: float = 0
    """The estimated duration, in seconds on one core."""
    details: CollectionDetails | ImportDetails | TrainingDetails | None = None
    """What the runner of its kind needs besides `settings`. None for `evaluate` and `measure`."""

    @cached_property
    def identity(self) -> StageIdentity:
        return {
            "stage": self.code.stage_id,
            "name": self.name,
            "code": str(self.code),
            "settings": json.loads(json.dumps(self.settings)),
            "parents": dict(self.parents),
            "seed": self.seed,
        }

    @cached_property
    def key(self) -> str:
        return hash_json(self.identity)

    @cached_property
    def population_key(self) -> str:
        """Equal for stages that can be trained as one population, that is, one vectorised batch.

        A float setting may differ between them, but must be zero in all or in none, since zero can
        disable a loss term.
        """
        settings = {
            name: value == 0 if isinstance(value, float) else value
            for name, value in self.settings.items()
        }
        content = [self.code.stage_id, str(self.code), self.name, settings]
        if isinstance(self.details, TrainingDetails):
            # Without `dimensions`, only stages on the same dataset can be vectorised.
            return hash_json([content, self.details.dimensions or self.parents["dataset"]])
        return hash_json(content)

    @property
    def continuation_key(self) -> str:
        return self.details.continuation_key if isinstance(self.details, TrainingDetails) else ""

    @property
    def rng_seed(self) -> int:
        """The seed of the stage's random generator, which does not depend on its settings."""
        return derive_rng_seed(self.seed, self.parents.get("dataset"), self.name)

    def without_source(self) -> Self:
        """Return a node that can be sent to another process, which gets the data from the store."""
        return replace(self, details=ImportDetails(None)) if self.kind == "import" else self


def derive_rng_seed(seed: int | None, dataset_key: str | None, stage_name: str) -> int:
    return int(hash_json([seed, dataset_key, stage_name]), 16)
