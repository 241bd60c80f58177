"""Inferring the MuJoCo physics that a user's dataset was collected in."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import h5py

from offsweep.core.errors import InputError
from offsweep.data.dataset import Dataset
from offsweep.data.readers import d4rl
from offsweep.simulation.environment import Environment, Physics

# The replay error is the median error of the next observation when the dataset's transitions are
# simulated. It is measured under both `physics` values, and the larger is divided by the smaller.
# That ratio is in the thousands for float32 data, and near 1 for coarse rounding or other dynamics.
DECISIVE_RATIO = 10  # above this, replay alone determines the physics
SUGGESTIVE_RATIO = 1.2  # above this, replay must agree with the file's name and metadata

Origin = Literal["d4rl", "d4rl_layout", "unknown"]


def infer_physics(environment: Environment, dataset: Dataset, path: Path | None) -> Physics:
    """Return the physics in which `dataset` was collected.

    The evidence, in order of precedence, is the file's `physics` attribute, the file's checksum,
    the replay error, and the file's name or metadata. Raise InputError if the evidence conflicts,
    or favours D4RL's physics only weakly.
    """
    recorded_physics = _read_recorded_physics(path) if path else None
    if recorded_physics:
        return recorded_physics
    if path and d4rl.is_published_file(path):
        return "d4rl"
    current_error = _measure_replay_error(dataset, replace(environment, physics="current"))
    d4rl_error = _measure_replay_error(dataset, replace(environment, physics="d4rl"))
    if current_error > DECISIVE_RATIO * d4rl_error:
        return "d4rl"
    if d4rl_error > DECISIVE_RATIO * current_error:
        return "current"

    origin = _classify_origin(path) if path and d4rl.is_d4rl_task(environment) else "unknown"
    # `not a > b` is also true if the errors are NaN, unlike `a <= b`.
    if origin == "d4rl" and not d4rl_error > SUGGESTIVE_RATIO * current_error:
        return "d4rl"
    if origin == "unknown" and not current_error > SUGGESTIVE_RATIO * d4rl_error:
        return "current"
    raise InputError(
        "the dataset may come from D4RL's physics, but replay is inconclusive: the median "
        f"error in {environment.id} is {d4rl_error:.2g} standard deviations in D4RL's physics and "
        f"{current_error:.2g} in current physics. Set physics: d4rl if it comes from mujoco-py or "
        "MuJoCo before 2.1.1, and otherwise physics: current"
    )


def _measure_replay_error(dataset: Dataset, environment: Environment) -> float:
    """Return the median observation error, or NaN if no step can be replayed."""
    # Imported here because MuJoCo is slow to import.
    from offsweep.data.quality.dynamics_replay import measure_replay_errors

    # MuJoCo warns of instability if the observations are not states of this environment.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        result = measure_replay_errors(dataset, environment)
    return result.observation_error if result else float("nan")


def _read_recorded_physics(path: Path) -> Physics | None:
    """Return the `physics` attribute that `offsweep data collect` writes."""
    if not h5py.is_hdf5(path):
        return None
    with h5py.File(path) as file:
        attribute = str(file.attrs.get("physics"))
    return next((physics for physics in get_args(Physics) if physics == attribute), None)


def _classify_origin(path: Path) -> Origin:
    """Classify a file by its name and its HDF5 keys.

    A D4RL file name or the key `metadata/algorithm` gives "d4rl". The key `infos/qpos` alone gives
    "d4rl_layout", because other tools write it too. Anything else gives "unknown".
    """
    if d4rl.is_dataset_name(path.stem):
        return "d4rl"
    if not h5py.is_hdf5(path):
        return "unknown"
    with h5py.File(path) as file:
        if "metadata/algorithm" in file:
            return "d4rl"
        return "d4rl_layout" if "infos/qpos" in file else "unknown"
