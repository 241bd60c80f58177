"""Reading and writing datasets in D4RL's HDF5 layout."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from offsweep.core.errors import InputError, find_closest_match
from offsweep.core.reference_scores import D4RL_MAX_EPISODE_STEPS
from offsweep.data import field_validation
from offsweep.data.dataset import Dataset
from offsweep.data.tabular.continuity import measure_continuity
from offsweep.data.transitions import RowArrays, assemble_dataset, infer_timeouts
from offsweep.policy import Normalizer, Policy

LOG_PROBS_KEY = "infos/action_log_probs"
SIMULATOR_STATE_KEYS = ("infos/qpos", "infos/qvel")
ATTRIBUTES = ("unfinished", "action_low", "action_high")
MAX_GROUP_DEPTH = 2
# A role is a key of a dataset entry's `columns`. See `tabular.column_mapping`.
KEYS_BY_ROLE = {
    "observation": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_observation": "next_observations",
    "log_prob": LOG_PROBS_KEY,
}

REQUIRED_KEYS = ("observations", "actions", "rewards", "terminals")
VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    "observations": field_validation.validate_matrix,
    "actions": field_validation.validate_matrix,
    "rewards": field_validation.validate_vector,
    "terminals": field_validation.validate_flags,
    "timeouts": field_validation.validate_flags,
    "next_observations": field_validation.validate_matrix,
    LOG_PROBS_KEY: field_validation.validate_vector,
}


def read_dataset(source: Path | BinaryIO, end_at_breaks: bool = False) -> Dataset:
    """Read a file from `write_dataset` or from D4RL. Users' files are read by `tabular.reader`.

    With `end_at_breaks`, an episode also ends wherever the next observation differs from the
    following row's observation. That happens, with no flag, where D4RL concatenated two files.
    """
    with open_file(source) as file:
        hdf5_arrays = {
            key: file[key] for key in VALIDATORS if isinstance(file.get(key), h5py.Dataset)
        }
        for key in REQUIRED_KEYS:
            if key not in hdf5_arrays:
                similar_key = find_closest_match(key, file.keys() - hdf5_arrays.keys())
                suggestion = f", only {similar_key}" if similar_key else ""
                raise InputError(f"the file has no array {key}{suggestion}")
        field_validation.check_size(sum(array.nbytes for array in hdf5_arrays.values()))
        field_validation.check_lengths(
            {key: (array.shape or [0])[0] for key, array in hdf5_arrays.items()}
        )
        arrays = {key: VALIDATORS[key](key, array[()]) for key, array in hdf5_arrays.items()}
        attributes = dict(file.attrs)

    notes = []
    if "timeouts" not in arrays:
        arrays["timeouts"] = infer_timeouts(arrays["terminals"], D4RL_MAX_EPISODE_STEPS)
        notes = [
            "The file has no timeouts, so episodes were ended "
            f"after {D4RL_MAX_EPISODE_STEPS:,} steps."
        ]
    if end_at_breaks and "next_observations" in arrays:
        ends = arrays["timeouts"] | arrays["terminals"]
        continuity = measure_continuity(arrays["observations"], arrays["next_observations"], ends)
        if continuity.is_sequential:
            arrays["timeouts"] = arrays["timeouts"] | continuity.breaks
    rows = RowArrays(
        arrays["observations"],
        arrays["actions"],
        arrays["rewards"],
        arrays["terminals"],
        ends=arrays["timeouts"],
        next_observations=arrays.get("next_observations"),
        log_probs=arrays.get(LOG_PROBS_KEY),
    )
    dataset = assemble_dataset(rows)
    dataset = replace(dataset, notes=[*notes, *dataset.notes])
    return apply_attributes(dataset, attributes)


def apply_attributes(dataset: Dataset, attributes: Mapping[str, Any]) -> Dataset:
    """Return `dataset` with `unfinished` and the action bounds from a file's `ATTRIBUTES`."""
    has_bounds = "action_low" in attributes
    return replace(
        dataset,
        unfinished=dataset.unfinished or bool(attributes.get("unfinished")),
        action_bounds=(attributes["action_low"], attributes["action_high"]) if has_bounds else None,
    )


def list_arrays(group: h5py.Group, max_depth: int = MAX_GROUP_DEPTH) -> dict[str, h5py.Dataset]:
    """Return the arrays by path, excluding D4RL's `metadata` group, which has no per-step data."""
    arrays = {}
    for name in group:
        member = group.get(name)
        if isinstance(member, h5py.Dataset):
            arrays[name] = member
        elif isinstance(member, h5py.Group) and max_depth and name != "metadata":
            nested_arrays = list_arrays(member, max_depth - 1)
            arrays |= {f"{name}/{path}": array for path, array in nested_arrays.items()}
    return arrays


def write_dataset(
    dataset: Dataset, destination: Path | BinaryIO, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write `dataset` in D4RL's layout, with `metadata` as attributes of the HDF5 file."""
    with h5py.File(destination, "w") as file:
        for key in VALIDATORS:
            array = dataset.log_probs if key == LOG_PROBS_KEY else getattr(dataset, key)
            if array is not None:
                file[key] = array
        file.attrs.update({"unfinished": dataset.unfinished, **(metadata or {})})
        if dataset.action_bounds:
            file.attrs["action_low"], file.attrs["action_high"] = dataset.action_bounds


def read_policy(path: Path) -> Policy:
    """Read a D4RL file's behaviour policy in its deterministic form, tanh(mean)."""
    with open_file(path) as file:
        if "metadata/policy/last_fc/weight" not in file:
            raise InputError(
                "the file has no metadata/policy; only D4RL's v1 and v2 medium and expert files do"
            )
        policy_group = file["metadata/policy"]
        for key, expected in ("nonlinearity", "relu"), ("output_distribution", "tanh_gaussian"):
            actual = policy_group[key].asstr()[()] if key in policy_group else expected
            if actual != expected:
                raise InputError(f"the policy's {key} is {actual}; only {expected} is supported")
        hidden_layer_count = sum(name.startswith("fc") for name in policy_group)
        layers = [*(f"fc{i}" for i in range(hidden_layer_count)), "last_fc"]
        arrays = [
            policy_group[f"{layer}/{parameter_name}"]
            for layer in layers
            for parameter_name in ("weight", "bias")
        ]
        field_validation.check_size(sum(array.nbytes for array in arrays))
        params = [np.ascontiguousarray(array[()].T, np.float32) for array in arrays]
    obs_dim = len(params[0])
    action_high = np.ones_like(params[-1])
    return Policy(params, Normalizer.from_action_bounds(obs_dim, -action_high, action_high))


@contextmanager
def open_file(source: Path | BinaryIO) -> Iterator[h5py.File]:
    try:
        with h5py.File(source, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"the file is truncated, corrupt or not HDF5: {error}") from None
