"""The stored record of an `ope` command. Its field names are part of the store's format."""

from typing import Any, ClassVar

from pydantic import BaseModel, Field

from offsweep.storage.record_history import HistoryRecord


class RunOPERecord(BaseModel, frozen=True):
    """The stages that evaluate one run's policy."""

    stages: dict[str, str]
    """Measurement name → stage key. The names are:

    - `fqe`: the training of the fitted Q evaluation (FQE) critic.
    - `fitted`: the FQE estimate.
    - `logging`: the behaviour policy's action noise.
    - `weighted`: the importance sampling estimates, and the in-sample improvement bound.
    - `held out`: the improvement bound of the policy retrained without the held-out episodes.
    - `truth`: the policy's value in the simulator.
    - `identifiability`, `calibration`: the dataset's measurements that `rollout` depends on.
    - `rollout`: the `model_rollout` estimate.
    """
    known: dict[str, Any] = {}
    """The entries of `RunFacts` that need no stage: `has_log_probs`, and `noise` if it is 0."""
    left_out: list[str]
    """Skip reasons: one sentence for each measurement that could not be planned."""


class OPERecord(HistoryRecord, frozen=True):
    """The stages that `ope` planned for a sweep."""

    directory_name: ClassVar[str] = "appraisals"
    command: ClassVar[str] = "`ope`"

    settings: dict[str, Any]
    """The `OPESettings`, with `gamma` resolved."""
    valuations: dict[str, RunOPERecord]
    """Run id → the stages that evaluate its policy."""
    identifiability: dict[str, dict[str, str]] = Field(default_factory=dict)
    """Dataset name → the keys of its stages `dynamics`, `identifiability` and `bc`."""
