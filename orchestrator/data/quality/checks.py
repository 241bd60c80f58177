"""`offsweep.data.check`: data quality checks to run before training on a dataset."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from offsweep.core.errors import InputError, prefix_errors
from offsweep.data.dataset import NOISE_FRACTION_THRESHOLD, BoolArray, Dataset
from offsweep.data.dataset_source import DatasetSource
from offsweep.data.history import stack_history
from offsweep.data.quality.action_bounds import describe_bound_violations
from offsweep.data.quality.action_noise import (
    MIN_ROW_COUNT,
    ActionNoiseEstimate,
    estimate_action_noise,
)
from offsweep.data.quality.discontinuities import TransitionArrays, fit_dynamics_model
from offsweep.data.quality.dynamics_replay import find_replay_jumps, measure_replay_errors
from offsweep.data.quality.hidden_state import suggest_history
from offsweep.data.sources import DatasetRef, resolve_source, use_dataset_import_directories
from offsweep.data.tabular.continuity import measure_continuity
from offsweep.policy import Array
from offsweep.simulation.environment import Environment, Physics
from offsweep.spec.datasets import DatasetEntry, parse_dataset_entry

Level = Literal["ok", "note", "warning", "skipped"]
CheckResult = tuple[Level, str]
"""A level and a message."""

# Below the lowest `explained_fraction` measured on a deterministic dataset, which is 0.82.
MIN_EXPLAINED_FRACTION = 0.7
# The default of the setting `std_epsilon`. A column with a smaller std stays small when normalised.
MIN_OBSERVATION_STD = 1e-3
# The other `physics` value is suggested if it reduces the replay error by more than this factor.
OTHER_PHYSICS_ERROR_RATIO = 10


@dataclass(frozen=True)
class Finding:
    """One result of the check named `topic`."""

    topic: str
    level: Level
    message: str


@use_dataset_import_directories
def check(ref: DatasetRef) -> list[Finding]:
    """Check a dataset for problems that would mislead training, and return them as findings.

    Args:
        ref: The dataset, in any form that `offsweep.data.load` accepts.

    Returns:
        One finding with the topic "reading" for each of `Dataset.notes`, then at least one for each
        of "determinism", "history", "columns", "bounds", "episodes", "rewards" and "replay" (which
        repeats the dataset's transitions in the environment, and compares the results).

    Raises:
        InputError: If `ref` is invalid, or the dataset cannot be read.
    """
    dataset, source, reset_warnings = _load_with_reset_warnings(ref)
    environment, history = source.environment, source.entry.history
    with prefix_errors(source.origin):
        estimate = estimate_action_noise(stack_history(dataset, history))
    results_by_topic: dict[str, Sequence[CheckResult]] = {
        "reading": [("note", note) for note in dataset.notes],
        "determinism": [_check_determinism(dataset, estimate)],
        "history": [_check_history(dataset, history, estimate)],
        "columns": list(_check_columns(dataset)) or [("ok", "Every column varies.")],
        "bounds": [_check_bounds(dataset)],
        "episodes": [*reset_warnings, *_check_episodes(dataset, environment)]
        or [("ok", f"{len(dataset.returns):,} episodes, with no boundary problems.")],
        "rewards": [_check_rewards(dataset)],
        "replay": [_check_replay(dataset, environment)],
    }
    return [
        Finding(topic, level, message)
        for topic, results in results_by_topic.items()
        for level, message in results
    ]


def _load_with_reset_warnings(
    ref: DatasetRef,
) -> tuple[Dataset, DatasetSource, list[CheckResult]]:
    """Load `ref`. If a user's dataset is rejected, retry without reset detection.

    `resets: marked` disables that detection, so the other checks can still run. If only the retry
    succeeds, the original error is returned as a warning.
    """
    entry = ref if isinstance(ref, DatasetEntry) else parse_dataset_entry(ref, "", Path())
    try:
        source = resolve_source(entry)
        return source.load_without_history(), source, []
    except InputError as error:
        if entry.ref is None:  # a user's file or in-memory data, which has no dataset id
            with suppress(InputError):
                source = resolve_source(entry.model_copy(update={"resets": "marked"}))
                warning: CheckResult = "warning", f"A sweep rejects this dataset. {error}."
                return source.load_without_history(), source, [warning]
        raise


def _check_history(
    dataset: Dataset, length: int, estimate: ActionNoiseEstimate | None
) -> CheckResult:
    if not estimate or not dataset.has_ordered_episodes:
        return "skipped", f"This check needs {MIN_ROW_COUNT} transitions, in ordered episodes."
    suggestion = suggest_history(dataset, length, estimate)
    if not suggestion:
        return "ok", "A longer history does not explain the actions much better."
    current_input = "one observation" if length == 1 else f"history: {length}"
    return "warning", (
        f"A history of {suggestion.length} observations leaves {suggestion.error:.2%} of the "
        f"action variance unexplained, against {suggestion.baseline_error:.2%} with "
        f"{current_input}. The behaviour policy has memory, such as a PID controller's integrator; "
        f"set history: {suggestion.length}."
    )


def _check_determinism(dataset: Dataset, estimate: ActionNoiseEstimate | None) -> CheckResult:
    if not estimate:
        return (
            "skipped",
            f"This check needs at least {MIN_ROW_COUNT} transitions, and varying actions.",
        )
    summary = (
        f"A BC policy explains {estimate.explained_fraction:.1%} of the held-out action variance; "
        f"the noise estimate from nearest neighbours is {estimate.noise_fraction:.2%} of "
        "that variance."
    )
    if estimate.noise_fraction >= NOISE_FRACTION_THRESHOLD:
        return "warning", f"{summary} The behaviour policy may be stochastic, or have hidden state."
    if estimate.explained_fraction < MIN_EXPLAINED_FRACTION:
        return "warning", (
            f"{summary} The behaviour policy may have hidden state, or the dataset may be too "
            "small."
        )
    if dataset.log_probs is not None:
        return "note", (
            f"{summary} The dataset has log-probabilities, so the behaviour policy is stochastic, "
            "but its noise is small."
        )
    return "ok", f"{summary} The behaviour policy looks deterministic."


def _check_columns(dataset: Dataset) -> Iterator[CheckResult]:
    fields: list[tuple[str, Array, Sequence[str]]] = [
        ("observations", dataset.observations, dataset.observation_names),
        ("actions", dataset.actions, dataset.action_names),
        ("rewards", dataset.rewards[:, None], ["the reward"]),
    ]
    constant_columns = []
    nearly_constant_columns = []
    for field_name, values, column_names in fields:
        for index, column in enumerate(values.T):
            name = column_names[index] if column_names else f"{field_name}[{index}]"
            std = column.std(dtype=np.float64)
            if column.min() == column.max():
                constant_columns.append(name)
            elif np.ptp(np.quantile(column, [0.001, 0.999])) == 0:
                nearly_constant_columns.append(f"{name} (one value in nearly every row)")
            elif field_name == "observations" and std < MIN_OBSERVATION_STD:
                nearly_constant_columns.append(
                    f"{name} (standard deviation {std:.1g}, so it stays small when normalised)"
                )
    if constant_columns:
        yield "warning", f"Constant: {', '.join(constant_columns)}."
    if nearly_constant_columns:
        yield "warning", f"Nearly constant: {', '.join(nearly_constant_columns)}."


def _check_bounds(dataset: Dataset) -> CheckResult:
    if not dataset.action_bounds:
        return "skipped", "There is no environment or action_bounds."
    if message := describe_bound_violations(dataset):
        return "warning", f"{message}."
    return "ok", "Every action lies within the bounds."


def _find_jumps(dataset: Dataset, environment: Environment | None) -> BoolArray:
    """Return a mask of the jumps: transitions with an outlying prediction error, as at a reset."""
    is_jump = np.zeros(len(dataset), np.bool_)
    transitions = TransitionArrays(
        observations=dataset.observations,
        actions=dataset.actions,
        next_observations=dataset.next_observations,
        is_transition=~dataset.terminals,
        ends=dataset.ends,
    )
    model = fit_dynamics_model(transitions)
    if model:
        is_jump[model.find_jumps()] = True
    if model and environment:
        is_jump[find_replay_jumps(model, environment)] = True
    return is_jump


def _warn_of_affected_rows(is_affected: BoolArray, description: str) -> Iterator[CheckResult]:
    if is_affected.any():
        first_row = is_affected.argmax()
        yield (
            "warning",
            f"{is_affected.sum():,} {description}; the first is transition {first_row}.",
        )


def _check_episodes(dataset: Dataset, environment: Environment | None) -> Iterator[CheckResult]:
    continuity = measure_continuity(dataset.observations, dataset.next_observations, dataset.ends)
    # A break is next_observations[i] != observations[i + 1]. A jump is a next_observations[i] that
    # is far from the prediction for observations[i] and actions[i].
    yield from _warn_of_affected_rows(
        continuity.breaks & ~dataset.ends,
        "next observation(s) differ from the following row's observation, "
        "with no terminal or timeout flag",
    )
    yield from _warn_of_affected_rows(
        _find_jumps(dataset, environment),
        "step(s) jump: the next observation has an outlying prediction error, "
        "which suggests an unmarked reset",
    )
    episode_count = len(dataset.returns)
    if not dataset.has_ordered_episodes:
        return  # the transitions are not in trajectory order, so episode lengths are unknown
    lengths = np.diff(np.flatnonzero(dataset.ends), prepend=-1)
    if environment:
        max_episode_steps = environment.get_spaces().max_episode_steps
        if lengths.max() > max_episode_steps:
            message = (
                f"An episode has {lengths.max():,} steps, but the time limit of {environment.id} "
                f"is {max_episode_steps:,}."
            )
            yield "warning", message
    empty_count = episode_count - len(lengths)  # episodes whose only row was dropped
    short_count = (lengths == 1).sum() + empty_count
    if short_count > episode_count / 10:
        message = f"{short_count:,} of {episode_count:,} episodes have at most one transition."
        yield "warning", message
    finished_lengths = lengths[:-1] if dataset.unfinished else lengths
    has_fixed_length = len(finished_lengths) > 2 and np.ptp(finished_lengths) == 0
    if has_fixed_length and dataset.terminals.sum() >= len(finished_lengths):
        length = finished_lengths[0]
        message = (
            f"Every episode is terminal after {length:,} steps. If that is a time limit, list the "
            "terminal column under columns.timeout."
        )
        yield "warning", message


def _check_rewards(dataset: Dataset) -> CheckResult:
    min_reward, max_reward = dataset.rewards.min(), dataset.rewards.max()
    if max_reward <= 0 and min_reward < 0 and dataset.terminals.any():
        return "warning", (
            "No reward is positive, and episodes can terminate, so early termination increases "
            "the return. Unless a terminal means success, add a bonus per step or a penalty for "
            "failing."
        )
    suffix = "" if dataset.terminals.any() else ", and no episode terminates"
    return "ok", f"Rewards range from {min_reward:.3g} to {max_reward:.3g}{suffix}."


def _check_replay(dataset: Dataset, environment: Environment | None) -> CheckResult:
    if not environment:
        return "skipped", "There is no environment."
    errors = measure_replay_errors(dataset, environment)
    if not errors:
        return "skipped", f"The state of {environment.id} cannot be set from an observation."
    summary = (
        f"Over {errors.transition_count} transitions replayed in {environment.title}, the median "
        f"error is {errors.observation_error:.1g} standard deviations in the next observation, "
        f"and {errors.reward_error:.1g} standard deviations in the reward."
    )
    if errors.is_within_tolerance:
        return "ok", summary
    other_physics: Physics = "d4rl" if environment.physics == "current" else "current"
    with suppress(InputError):  # only MuJoCo tasks have a second physics setting
        other_errors = measure_replay_errors(dataset, replace(environment, physics=other_physics))
        max_error = errors.observation_error / OTHER_PHYSICS_ERROR_RATIO
        if other_errors and other_errors.observation_error < max_error:
            return "warning", f"{summary} The dataset replays better with physics: {other_physics}."
    return "warning", (
        f"{summary} The dataset's values are rounded, or it was collected under different dynamics."
    )
