"""`dry_run`: the stages that a sweep would compute, and how they differ from stored ones."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from offsweep.algorithms.step_schedule import get_final_step
from offsweep.planning import continuation
from offsweep.planning.planner import Plan, make_plan
from offsweep.planning.stage_node import StageNode
from offsweep.spec.grid import format_setting
from offsweep.spec.loader import SpecLike
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.continuation_index import list_continuation_keys
from offsweep.storage.integrity import IntegrityChecker
from offsweep.storage.stage_metadata import StageIdentity
from offsweep.storage.store import Store

MAX_COMPARED_STAGES = 2000  # of the most recently stored; each costs a commit record read


@dataclass(frozen=True)
class MissingStage:
    node: StageNode
    changes: Mapping[str, tuple[str, str]]
    """Field → (old, new), relative to the most similar stored stage of the same name, if any."""
    corruption_message: str | None = None
    """If the stage is stored but corrupt, a message that names the file."""
    first_step: int = 0
    """The length of the shorter stage that it continues from, or 0."""
    restart_reason: str | None = None
    """Why it starts from step 0, although a stage of no more steps is stored."""

    @property
    def differences(self) -> list[str]:
        """`changes` as text, such as `beta 0.1 → 3.0`."""
        return [f"{name} {old} → {new}" for name, (old, new) in self.changes.items()]

    @property
    def update_count(self) -> int:
        """The number of steps to train, disregarding checkpoints."""
        is_training = self.node.kind == "train"
        return get_final_step(self.node.settings) - self.first_step if is_training else 0

    @property
    def start_description(self) -> str | None:
        """`first_step` or `restart_reason`, as text."""
        if self.first_step and not self.update_count:
            return "reuses a stage of the same length, without training"
        if self.first_step:
            return f"continues from step {self.first_step:,}"
        return self.restart_reason and f"starts from step 0, since {self.restart_reason}"


@dataclass(frozen=True)
class DryRunResult:
    plan: Plan
    missing: Sequence[MissingStage]


def dry_run(
    spec: SpecLike,
    out: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    name: str | None = None,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    address: str | None = None,
) -> DryRunResult:
    """Plan a sweep, and list the stages that it would compute. The store is not modified.

    Args:
        spec: The path of a YAML file, the name of a bundled search space, or a mapping.
        out: The store's directory or URI. It need not exist.
        overrides: Dotted key path in the spec → new value, as with `--set`.
        name, device, address: As for `sweep`. They determine what `precision: auto` stands for.

    Returns:
        The `plan`, and in `missing` an item for each stage that is absent or corrupt.

    Raises:
        InputError: The spec, one of its datasets, or `out` is invalid.
        StorageError: The store cannot be read.
    """
    store = Store.open(out)
    plan = make_plan(spec, overrides, name, store, device, bool(address))
    integrity = IntegrityChecker(store).verify_stages(plan.nodes.keys(), plan.manifest.runs)
    missing_nodes = [
        node for node in plan.nodes.values() if node.key not in integrity.committed_attempts
    ]
    finders_by_name = _build_finders(store, integrity.committed_attempts) if missing_nodes else {}
    indexed_keys = list_continuation_keys(store)
    planned_prefix_keys = continuation.find_planned_prefixes(missing_nodes)

    def explain_node(node: StageNode) -> MissingStage:
        if node.key in integrity.corruption_messages:
            return MissingStage(node, {}, integrity.corruption_messages[node.key])
        finder = finders_by_name.get(node.name)
        stage = MissingStage(node, finder.find_changes(node) if finder else {})
        if node.kind != "train":
            return stage
        is_indexed = node.continuation_key in indexed_keys
        candidates = continuation.list_candidates(store, node) if is_indexed else []
        planned_prefix = plan.nodes.get(planned_prefix_keys.get(node.key, ""))
        return _explain_continuation(stage, candidates, planned_prefix)

    return DryRunResult(plan, [explain_node(node) for node in missing_nodes])


def _explain_continuation(
    stage: MissingStage, candidates: Sequence[CommitRecord], planned_prefix: StageNode | None
) -> MissingStage:
    """Return the training stage with its `first_step` or its `restart_reason`, if it has either."""
    obstacles = [continuation.find_record_obstacle(stage.node, record) for record in candidates]
    prefix_lengths = [
        record.facts["steps"]
        for record, obstacle in zip(candidates, obstacles, strict=True)
        if not obstacle
    ]
    if planned_prefix:
        prefix_lengths.append(get_final_step(planned_prefix.settings))
    if prefix_lengths:
        return replace(stage, first_step=max(prefix_lengths))
    if obstacles:
        return replace(stage, restart_reason=obstacles[0])

    changed_parents = [name for name in stage.changes if name.startswith("parent ")]
    other_changes = stage.changes.keys() - changed_parents
    if not other_changes or not other_changes <= continuation.LENGTH_SETTINGS:
        return stage
    if changed_parents:
        return replace(stage, restart_reason=f"its {changed_parents[0]} changes")
    old_steps, new_steps = map(int, stage.changes.get("steps", (0, 0)))
    if old_steps > new_steps:
        return stage
    reason = "the stored stage has no optimiser state: it diverged, or predates offsweep 0.7"
    return replace(stage, restart_reason=reason)


class _SimilarStageFinder:
    """Finds, among stored stages of one name, the one with the fewest differing identity fields."""

    def __init__(self, identities: Sequence[StageIdentity]) -> None:
        self._stored_fields = [_format_fields(identity) for identity in identities]
        self._field_names = sorted({name for fields in self._stored_fields for name in fields})
        # Shape (stage count, field count). Integers let NumPy compare all stages at once.
        self._hashes = np.array([self._hash_fields(fields) for fields in self._stored_fields])

    def find_changes(self, node: StageNode) -> dict[str, tuple[str, str]]:
        new_fields = _format_fields(node.identity)
        difference_counts = (self._hashes != self._hash_fields(new_fields)).sum(axis=1)
        old_fields = self._stored_fields[difference_counts.argmin()]
        return {
            name: (old_fields.get(name, "unset"), new_fields.get(name, "unset"))
            for name in new_fields | old_fields
            if old_fields.get(name) != new_fields.get(name)
        }

    def _hash_fields(self, fields: Mapping[str, str]) -> list[int]:
        return [hash(fields.get(name)) for name in self._field_names]


def _build_finders(store: Store, attempts: Mapping[str, str]) -> dict[str, _SimilarStageFinder]:
    """Return stage name → finder. `attempts` maps keys to attempt ids, which sort by time."""
    recent_attempts = sorted(attempts.items(), key=lambda item: item[1])[-MAX_COMPARED_STAGES:]
    identities_by_name = defaultdict(list)
    for record in store.read_commit_records(sorted(recent_attempts)).values():
        identity = record.identity
        identities_by_name[identity["name"]].append(identity)
    return {
        name: _SimilarStageFinder(identities) for name, identities in identities_by_name.items()
    }


def _format_fields(identity: StageIdentity) -> dict[str, str]:
    parents = {f"parent {role}": key[:8] for role, key in identity["parents"].items()}
    fields = {"stage": identity["stage"], "code": identity["code"], "seed": identity["seed"]}
    return {
        name: format_setting(value)
        for name, value in (fields | identity["settings"] | parents).items()
    }
