"""Reading the stored stage that a training stage continues from."""

from contextlib import suppress

import safetensors.torch
import torch

from offsweep.algorithms.learner import State
from offsweep.algorithms.step_schedule import list_snapshot_steps
from offsweep.algorithms.trainer import unflatten_state
from offsweep.planning import continuation
from offsweep.policy import Policy
from offsweep.runners.context import StageContext
from offsweep.storage.artifact_names import (
    TRAINER_STATE_FILENAME,
    WEIGHTS_FILENAME,
    format_snapshot_filename,
)
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.integrity import TRAINING_INPUT_PATTERNS
from offsweep.storage.store import CorruptArtifactError


def load_longest_prefix(context: StageContext, min_step: int) -> State | None:
    """Return the longest intact prefix of more than `min_step` steps, as a checkpoint's entries."""
    for candidate in continuation.list_candidates(context.store, context.node):
        if candidate.facts["steps"] <= min_step:
            break
        with suppress(CorruptArtifactError):
            has_obstacle = continuation.find_record_obstacle(context.node, candidate)
            if not has_obstacle and _has_same_inputs(context, candidate):
                return _read_prefix(context, candidate)
    return None


def _has_same_inputs(context: StageContext, candidate: CommitRecord) -> bool:
    """Compare checksums: a parent that was trained again on other hardware has other weights."""
    for role, parent in context.parents.items():
        other_parent = context.store.read_commit_record(
            candidate.identity["parents"][role], candidate.parents[role]
        )
        for filename in TRAINING_INPUT_PATTERNS:
            if parent.files.get(filename) != other_parent.files.get(filename):
                return False
    return True


def _read_prefix(context: StageContext, prefix: CommitRecord) -> State:
    store, final_step = context.store, prefix.facts["steps"]
    entries: State = {}
    for filename in WEIGHTS_FILENAME, TRAINER_STATE_FILENAME:
        entries |= unflatten_state(safetensors.torch.load(store.read(prefix, filename)))
    for step in list_snapshot_steps(context.node.settings):
        if step == final_step:
            entries[f"@{step}"] = [param.clone() for param in entries["actor"]]
        elif step < final_step:
            snapshot = Policy.from_bytes(store.read(prefix, format_snapshot_filename(step)))
            entries[f"@{step}"] = list(map(torch.tensor, snapshot.params))
    return entries
