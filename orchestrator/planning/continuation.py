"""Deciding whether a training stage can continue from the final state of a stored one.

The stored stage is then a prefix of the new stage: the new stage would repeat all of its updates,
so it skips them, and still writes the files of a run from step 0.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from offsweep.algorithms.stages import MAX_SNAPSHOTS
from offsweep.algorithms.step_schedule import (
    MIN_COMPILED_STEPS,
    STOP_STEP,
    get_final_step,
    list_snapshot_steps,
    should_compile,
)
from offsweep.planning.stage_node import StageNode, TrainingDetails, hash_json
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.continuation_index import read_indexed_records
from offsweep.storage.store import Store

Settings = Mapping[str, Any]

LENGTH_SETTINGS = {"steps", STOP_STEP, "snapshots", "compile"}
"""The settings in which a prefix may differ. `find_obstacle` compares them."""


def add_continuation_key(node: StageNode, nodes: Mapping[str, StageNode]) -> StageNode:
    """Return the training stage `node` with its `continuation_key`. `nodes` has its parents."""
    assert isinstance(node.details, TrainingDetails)
    settings = node.identity["settings"]
    content = {
        **node.identity,
        "settings": {name: settings[name] for name in settings.keys() - LENGTH_SETTINGS},
        "parents": {role: _identify_input(nodes[key]) for role, key in node.parents.items()},
    }
    return replace(node, details=replace(node.details, continuation_key=hash_json(content)))


def _identify_input(parent: StageNode) -> object:
    """Return a JSON value that determines what children read of `parent`: not its snapshots."""
    if not parent.continuation_key:
        return parent.key
    settings = parent.settings
    length = settings["steps"], get_final_step(settings)
    return [parent.continuation_key, length, should_compile(settings)]


def list_candidates(store: Store, node: StageNode) -> list[CommitRecord]:
    """Return the stored stages with `node`'s continuation key and no more steps, longest first."""
    records = read_indexed_records(store, node.continuation_key) if node.continuation_key else []
    candidates = [
        record
        for record in records
        if record.key != node.key and record.facts["steps"] <= get_final_step(node.settings)
    ]
    return sorted(candidates, key=lambda record: -record.facts["steps"])


def find_record_obstacle(node: StageNode, candidate: CommitRecord) -> str | None:
    """Return why `candidate`, from `list_candidates`, is not a prefix of `node`; else None."""
    stored_settings = candidate.identity["settings"]
    return find_obstacle(node.settings, stored_settings, candidate.facts["reads_steps"])


def find_obstacle(settings: Settings, prefix_settings: Settings, reads_steps: bool) -> str | None:
    """Return why a stage cannot continue from one with its `continuation_key`; else None.

    `reads_steps` is whether the learner of that shorter stage read the setting `steps`.
    """
    if settings["steps"] != prefix_settings["steps"]:
        if settings.get("lr_schedule") == "cosine":
            return "its cosine learning-rate schedule depends on `steps`"
        if reads_steps:
            return "its learner reads `steps`"
    if should_compile(settings) != should_compile(prefix_settings):
        return (
            "compiled and eager updates round differently, and only one of the two stages is "
            f"compiled (a stage of fewer than {MIN_COMPILED_STEPS:,} steps needs `compile: always`)"
        )
    if missing_steps := _find_missing_snapshots(settings, prefix_settings):
        # Suggest the count that keeps the prefix's interval between snapshots.
        ratio = settings["steps"] / prefix_settings["steps"]
        count = math.ceil(prefix_settings.get("snapshots", 0) * ratio)
        is_remedy = ratio > 1 and not _find_missing_snapshots(
            {**settings, "snapshots": count}, prefix_settings
        )
        remedy = (
            f" (`snapshots: {count}` avoids that)" if is_remedy and count <= MAX_SNAPSHOTS else ""
        )
        return f"it needs a snapshot of step {missing_steps[0]:,}, which was not saved{remedy}"
    return None


def _find_missing_snapshots(settings: Settings, prefix_settings: Settings) -> list[int]:
    prefix_length = get_final_step(prefix_settings)
    saved_steps = {*list_snapshot_steps(prefix_settings), prefix_length}
    skipped_steps = [step for step in list_snapshot_steps(settings) if step <= prefix_length]
    return [step for step in skipped_steps if step not in saved_steps]


def find_planned_prefixes(nodes: Sequence[StageNode]) -> dict[str, str]:
    """Return stage key → the key of the longest earlier or shorter prefix among `nodes`.

    It assumes that no learner reads `steps`, which is known only once it has run.
    """
    prefix_keys = {}
    shorter_nodes: dict[str, list[StageNode]] = {}
    continuable_nodes = [node for node in nodes if node.continuation_key]
    for node in sorted(continuable_nodes, key=lambda node: get_final_step(node.settings)):
        candidates = shorter_nodes.setdefault(node.continuation_key, [])
        for candidate in reversed(candidates):
            if not find_obstacle(node.settings, candidate.settings, reads_steps=False):
                prefix_keys[node.key] = candidate.key
                break
        candidates.append(node)
    return prefix_keys
