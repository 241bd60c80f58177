"""Normalising a dataset for training, and creating a stage's learner on it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from offsweep.algorithms.errors import DefinitionError
from offsweep.algorithms.learner import CLIPPED_ACTION_THRESHOLD, Learner, State, Task
from offsweep.algorithms.learner_checks import check_learner
from offsweep.algorithms.stages import OPTIONAL_SETTING_DEFAULTS
from offsweep.algorithms.tracked_settings import TrackedSettings, TrackedValue
from offsweep.core.errors import InputError
from offsweep.data.dataset import Dataset
from offsweep.planning.fingerprint import is_built_in
from offsweep.planning.registry import import_stage_function
from offsweep.policy import Array, Normalizer

SCALED_RETURN_RANGE = 1000  # with `reward_scale: return_range`

TrainingColumns = dict[str, Array]
"""Column name → array with one row per transition."""


def preprocess_dataset(
    dataset: Dataset, normalise: bool, std_epsilon: float
) -> tuple[TrainingColumns, Normalizer]:
    """Rescale the actions to [−1, 1] and, if `normalise`, standardise the observations.

    Standardising is (obs − mean) / (std + std_epsilon), per column. Return the training columns,
    and the `Normalizer` that applies the same transforms.
    """
    assert dataset.action_bounds, "planning rejects a dataset without action bounds"
    normalizer = Normalizer.from_action_bounds(dataset.obs_dim, *dataset.action_bounds)
    if normalise:
        mean = dataset.observations.mean(0, dtype=np.float64)
        std = dataset.observations.std(0, dtype=np.float64) + std_epsilon
        normalizer = Normalizer(
            mean.astype(np.float32), std.astype(np.float32), *dataset.action_bounds
        )
    columns = {
        "obs": normalizer.normalize_observation(dataset.observations),
        "action": normalizer.normalize_action(dataset.actions),
        "reward": dataset.rewards,
        "next_obs": normalizer.normalize_observation(dataset.next_observations),
        "terminal": dataset.terminals.astype(np.float32),
        "end": dataset.ends.astype(np.float32),  # 1 on an episode's last row: terminal or timeout
    }
    if dataset.log_probs is not None:
        # Change of variables: log_prob += Σ log((high − low) / 2) over the unclipped action
        # dimensions. A clipped dimension has a probability mass, which rescaling does not change.
        log_half_ranges = np.log((normalizer.action_high - normalizer.action_low) / 2)
        is_unclipped = abs(columns["action"]) < CLIPPED_ACTION_THRESHOLD
        columns["log_prob"] = dataset.log_probs + is_unclipped @ log_half_ranges
    return columns, normalizer


def compute_reward_transform(
    settings: Mapping[str, Any], rewards: Array, ends: NDArray[np.bool_]
) -> tuple[float, float]:
    """Return (scale, shift): training sees reward · scale + shift. `ends` flags last rows."""
    settings = {**OPTIONAL_SETTING_DEFAULTS, **settings}
    scale = settings["reward_scale"]
    if scale == "return_range":
        first_rows = np.flatnonzero(np.r_[True, ends[:-1]])
        return_range = float(np.ptp(np.add.reduceat(rewards.astype(np.float64), first_rows)))
        scale = SCALED_RETURN_RANGE / return_range if return_range else 1.0
    return scale, settings["reward_shift"]


def transform_rewards(columns: TrainingColumns, settings: Mapping[str, Any]) -> TrainingColumns:
    """Return the whole dataset's `columns` with `reward_scale` and `reward_shift` applied."""
    scale, shift = compute_reward_transform(settings, columns["reward"], columns["end"] > 0)
    if (scale, shift) == (1, 0):
        return columns
    return columns | {"reward": np.asarray(columns["reward"] * scale + shift)}


def create_task(
    columns: TrainingColumns,
    settings: Mapping[str, Any],
    parents: Mapping[str, State],
    rng: np.random.Generator,
) -> Task:
    """Return the `Task` (a learner factory's input), with tensors that share `columns`' memory."""
    tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
    episode_ends = tensors.pop("end") > 0
    log_probs = tensors.pop("log_prob", None)
    return Task(
        tensors, {**OPTIONAL_SETTING_DEFAULTS, **settings}, parents, rng, episode_ends, log_probs
    )


def create_learner(
    stage_id: str,
    columns: TrainingColumns,
    settings: Mapping[str, Any],
    parents: Mapping[str, State],
    rng_seed: int,
    device: str = "cpu",
    tracked_steps: TrackedValue | None = None,
) -> tuple[Learner, np.random.Generator]:
    """Return the learner of `stage_id`, and the random generator for sampling its batches.

    If `tracked_steps` is given, it records whether the learner reads the setting `steps`.
    Raises InputError if a user's learner has an invalid network or an undeclared forward pass.
    """
    # Separate generators, so that the batches do not depend on how many weights are initialised.
    initialisation_rng, batch_rng = np.random.default_rng(rng_seed).spawn(2)
    learner_factory = import_stage_function(stage_id)
    task = create_task(columns, settings, parents, initialisation_rng)
    learner_settings = task.settings
    if tracked_steps:
        learner_settings = TrackedSettings({**task.settings, "steps": tracked_steps})
    try:
        learner: Learner = learner_factory(replace(task, settings=learner_settings, device=device))
        if not is_built_in(stage_id):
            check_learner(learner, task)
    except DefinitionError as error:
        raise InputError(f"{stage_id}: {error}") from None
    return learner, batch_rng
