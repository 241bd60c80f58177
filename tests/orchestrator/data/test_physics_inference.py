"""Inference of the physics in which a user's dataset is evaluated: "current" or "d4rl".

Replay simulates the dataset's transitions under both values, and compares the errors.
"""

import hashlib
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest

from offsweep import InputError
from offsweep.core.progress import run_to_completion
from offsweep.data.collection.policy_loader import load_policy
from offsweep.data.collection.rollout import RolloutConfig, collect_transitions
from offsweep.data.readers import d4rl
from offsweep.data.sources import resolve_source
from offsweep.simulation.environment import Environment
from tests.support import require_shared_file

KEYS = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
# D4RL's files have both arrays. Other tools write `infos/qpos` too, so it is weak evidence.
D4RL_LAYOUT = {"infos/qpos": np.zeros((150, 6))}
D4RL_METADATA = {"metadata/algorithm": "SAC"}


@cache
def collect_arrays(physics):
    environment = Environment("Hopper-v4", max_episode_steps=50, physics=physics)
    dataset = run_to_completion(
        collect_transitions(
            RolloutConfig(load_policy("hopper-medium", environment), environment, transitions=150)
        )
    )
    return {key: getattr(dataset, key) for key in KEYS}


def round_arrays(arrays, decimals):
    """Round the float arrays. Replay is then weak evidence at 4 `decimals`, and none at 1."""
    return arrays | {key: arrays[key].round(decimals) for key in KEYS[:4]}


def write_file(name, arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)
    return name


def get_physics(path, env="Hopper-v4", **entry):
    return resolve_source({"path": path, "env": env, **entry}).environment.physics


@pytest.mark.parametrize("physics", ["current", "d4rl"])
@pytest.mark.parametrize(
    ("name", "extra_arrays"),
    [
        ("log.hdf5", {}),
        ("log.hdf5", D4RL_LAYOUT),
        ("log.hdf5", D4RL_METADATA),
        ("hopper_random-v2.hdf5", D4RL_LAYOUT),
    ],
)
def test_replay_takes_precedence_over_the_layout_and_the_name(physics, name, extra_arrays):
    assert get_physics(write_file(name, collect_arrays(physics) | extra_arrays)) == physics


def test_replay_infers_physics_without_next_observations_and_from_npz_and_in_memory_data():
    arrays = collect_arrays("d4rl")
    v0_arrays = {key: arrays[key] for key in KEYS if key != "next_observations"}
    assert get_physics(write_file("v0.hdf5", v0_arrays)) == "d4rl"
    np.savez("log.npz", **arrays)
    assert get_physics("log.npz") == "d4rl"
    assert resolve_source({"data": arrays, "env": "Hopper-v4"}).environment.physics == "d4rl"


@pytest.mark.parametrize(
    ("name", "extra_arrays", "expected"),
    [
        ("hopper_medium_expert-v2.hdf5", D4RL_LAYOUT, "d4rl"),
        ("hopper_mixed.hdf5", {}, "d4rl"),
        ("hopper-random-v1.h5", {}, "d4rl"),
        ("log.hdf5", D4RL_METADATA, "d4rl"),
        ("log.hdf5", {}, "current"),  # the default, when nothing identifies the file as D4RL's
    ],
)
def test_the_filename_or_metadata_determines_physics_if_replay_is_inconclusive(
    name, extra_arrays, expected
):
    arrays = round_arrays(collect_arrays("d4rl"), decimals=1) | extra_arrays
    assert get_physics(write_file(name, arrays)) == expected


@pytest.mark.parametrize(
    ("physics", "decimals", "extra_arrays"),
    [
        ("d4rl", 1, D4RL_LAYOUT),  # only the layout suggests D4RL
        ("d4rl", 4, {}),  # replay favours D4RL's physics only weakly
        ("current", 4, D4RL_METADATA),  # replay contradicts the metadata
    ],
)
def test_weak_or_conflicting_evidence_is_rejected_until_physics_is_set(
    physics, decimals, extra_arrays
):
    path = write_file("log.hdf5", round_arrays(collect_arrays(physics), decimals) | extra_arrays)
    with pytest.raises(InputError, match=r"log.hdf5: .*Set physics: d4rl .* physics: current"):
        get_physics(path)
    assert get_physics(path, physics=physics) == physics


def test_a_published_checksum_implies_d4rl_physics_under_any_filename(monkeypatch):
    path = write_file("log.hdf5", round_arrays(collect_arrays("d4rl"), decimals=1))
    content = Path(path).read_bytes()
    for sha256, expected in (hashlib.sha256(content).hexdigest(), "d4rl"), ("0" * 64, "current"):
        checksums = {"hopper_random.hdf5": (len(content), sha256)}
        monkeypatch.setattr(d4rl, "read_published_checksums", checksums.copy)
        assert get_physics(path) == expected


@pytest.mark.parametrize("physics", ["current", "d4rl"])
def test_the_physics_attribute_of_an_hdf5_file_determines_physics(physics):
    path = write_file("log.hdf5", round_arrays(collect_arrays(physics), decimals=1) | D4RL_LAYOUT)
    with h5py.File(path, "a") as file:
        file.attrs["physics"] = physics
    assert get_physics(path) == physics


def test_a_d4rl_id_keeps_d4rls_physics_when_env_is_given():
    entry = {"ref": "hopper-medium-v2", "env": "Hopper-v4"}
    assert resolve_source(entry).environment == Environment("Hopper-v4", physics="d4rl")
    assert resolve_source(entry | {"physics": "current"}).environment == Environment("Hopper-v4")


@pytest.mark.parametrize("task", ["Hopper", "Walker2d", "HalfCheetah"])
def test_real_d4rl_transitions_get_d4rls_physics_under_another_filename(task):
    Path("log.hdf5").symlink_to(require_shared_file(f"d4rl_samples/{task.lower()}-medium-v2.hdf5"))
    assert get_physics("log.hdf5", f"{task}-v4") == "d4rl"
