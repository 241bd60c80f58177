"""The environment of each dataset in a sweep, from its evaluation stages' commit records."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from offsweep.planning.stage_node import hash_json
from offsweep.spec.schema import EvaluationSettings
from offsweep.storage.manifest import Manifest, Run
from offsweep.storage.stage_metadata import StageIdentity
from offsweep.storage.store import CorruptArtifactError, Store

Attributes: TypeAlias = dict[str, str]
"""The properties that identify an environment or a dataset, as text: `{"env": ..., "g": "1.6"}`.

`max_episode_steps` is omitted if it has its default value.
"""

HASH_LENGTH = 6  # hexadecimal digits shown in a label
MAX_VALUE_LENGTH = 40  # characters
# The built-in attributes. A kwarg of the same name is labelled `kwargs.NAME`, to avoid a collision.
RESERVED_NAMES = ("data", "reference", "env", "physics", "max_episode_steps", "wrappers", "code")


def read_evaluation_identities(
    sweeps: Sequence[tuple[Store, Manifest]], committed_attempts: Sequence[Mapping[str, str]]
) -> list[dict[str, StageIdentity]]:
    """For each sweep, map each dataset name to the identity of an evaluation in its environment.

    `committed_attempts` has each store's `get_committed_attempts()`. A dataset is omitted if it has
    no environment, or if no sweep has committed an evaluation in that environment. A stage's
    identity is the content that its key hashes, which includes the environment's arguments.
    """
    identities_per_sweep = [
        _read_committed_evaluations(store, manifest, attempts)
        for (store, manifest), attempts in zip(sweeps, committed_attempts, strict=True)
    ]
    # A dataset with no committed evaluation uses that of any sweep in the same environment.
    candidates = [
        identity for identities in identities_per_sweep for identity in identities.values()
    ]
    for (_, manifest), identities in zip(sweeps, identities_per_sweep, strict=True):
        for dataset, run in {run.dataset: run for run in manifest.runs}.items():
            for candidate in candidates:
                if dataset not in identities and _has_same_environment(manifest, run, candidate):
                    identities[dataset] = candidate
    return identities_per_sweep


def describe_evaluation_environment(identity: StageIdentity) -> Attributes:
    """Return the attributes of an evaluation's environment, including the hash of user code."""
    settings = identity["settings"]
    attributes = describe_environment(settings["environment"], settings["files"])
    code_hash = identity["code"].partition("+")[2]  # the HASH of `vN+HASH`, or ""
    return attributes | ({"code": code_hash[:HASH_LENGTH]} if code_hash else {})


def describe_environment(environment: Mapping[str, Any], files: Mapping[str, str]) -> Attributes:
    """Return the attributes that distinguish `environment`, which has the fields of `Environment`.

    `files` maps each kwarg that is a file path to the SHA-256 of that file.
    """
    from gymnasium import registry  # slow to import, and not needed for a single sweep

    attributes = {"env": environment["id"], "physics": environment["physics"]}
    default_max_steps = getattr(registry.get(environment["id"]), "max_episode_steps", None)
    if environment["max_episode_steps"] not in (None, default_max_steps):
        attributes["max_episode_steps"] = str(environment["max_episode_steps"])
    for name, value in sorted(environment["kwargs"].items()):
        label = f"kwargs.{name}" if name in RESERVED_NAMES else name
        # A file is identified by its content, since its path changes when a project is moved.
        is_file = name in files
        attributes[label] = f"file {files[name][:HASH_LENGTH]}" if is_file else _format_value(value)
    if wrappers := environment["wrappers"]:
        class_names = "+".join(path.rpartition(":")[2] for path, _ in wrappers)
        attributes["wrappers"] = f"{class_names} {hash_json(wrappers)[:HASH_LENGTH]}"
    return attributes


def format_differences(attributes: Attributes, variants: Sequence[Attributes]) -> str:
    """Format the `attributes` that differ between `variants`, as in `g=1.6, physics=d4rl`."""
    names = dict.fromkeys(name for variant in variants for name in variant)
    return ", ".join(
        f"{name}={attributes.get(name, 'default')}"
        for name in sorted(names)
        if len({variant.get(name) for variant in variants}) > 1
    )


def _read_committed_evaluations(
    store: Store, manifest: Manifest, attempts: Mapping[str, str]
) -> dict[str, StageIdentity]:
    identities: dict[str, StageIdentity] = {}
    for run in manifest.runs:
        key = run.stages.get("evaluation", "")
        if run.dataset not in identities and key in attempts:
            with suppress(CorruptArtifactError):
                identities[run.dataset] = store.read_commit_record(key, attempts[key]).identity
    return identities


def _has_same_environment(manifest: Manifest, run: Run, candidate: StageIdentity) -> bool:
    """Return whether `run` is evaluated in the environment of `candidate`.

    A manifest stores only the key of the run's evaluation stage. This computes the key that the
    stage would have in the candidate's environment, and compares the two.
    """
    evaluation_settings = EvaluationSettings(**manifest.spec.get("evaluation") or {}).model_dump()
    identity = candidate | {
        "settings": candidate["settings"] | evaluation_settings,
        "parents": {"dataset": run.stages["dataset"], "policy": run.policy},
        "seed": run.seed,
    }
    return hash_json(identity) == run.stages.get("evaluation")


def _format_value(value: Any) -> str:
    """Format as JSON, with 10.0 written as 10. A long value is truncated, and ends in its hash."""
    normalised = json.loads(json.dumps(value), parse_float=_parse_number)
    text = json.dumps(normalised, sort_keys=True, ensure_ascii=False)
    if len(text) <= MAX_VALUE_LENGTH:
        return text
    return f"{text[: MAX_VALUE_LENGTH // 2]}… {hash_json(text)[:HASH_LENGTH]}"


def _parse_number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number
