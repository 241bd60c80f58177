"""Action ablation: retrain a critic with and without its action input, and compare TD errors.

In settings, parent roles and facts (the metadata that a stage stores), the retrained critic with
the action input is called `seeing`, and the state-only critic is called `blind`.
"""

from dataclasses import replace
from functools import partial
from typing import TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offsweep.algorithms import episodes
from offsweep.algorithms.learner import (
    Batch,
    Hyperparameters,
    Learner,
    Metrics,
    State,
    Task,
    Update,
)
from offsweep.algorithms.module_graph import ModuleGraph
from offsweep.algorithms.networks import Network, get_architecture
from offsweep.algorithms.trainer import Trainer
from offsweep.runners import preprocessing
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.runners.dataset_cache import load_shared_columns
from offsweep.runners.retraining import build_subset_learner
from offsweep.runners.training_state import load_parent_weights

HOLDOUT_INTERVAL = 5  # every fifth episode is held out
# A dataset with fewer than MIN_EPISODES episodes is split into that many equal blocks of rows.
MIN_EPISODES = 25
MAX_EPISODE_GROUPS = 200  # the bootstrap resamples groups of held-out episodes
ROWS_PER_GROUP = 512  # sampled with replacement, to estimate a group's TD error
BOOTSTRAP_RESAMPLES = 2000


class HoldoutErrorFacts(TypedDict):
    seeing_error: float
    """The held-out TD error of the retrained critic with the action input."""
    blind_error: float
    """The held-out TD error of the state-only critic."""
    blind_ratio_low: float
    blind_ratio_high: float
    """The 95% bootstrap interval of blind_error / seeing_error."""


def build_ablation_learner(task: Task) -> Learner:
    """Rebuild the learner that trained the critic, on all episodes except the held-out ones.

    If the setting `blind` is true, the critics ignore their action input.
    """
    episode_indices = _get_episode_indices(task.ends.numpy())
    training_mask = torch.from_numpy(~_is_held_out(episode_indices))
    learner = build_subset_learner(task, training_mask)
    if not task.settings["blind"]:
        return learner
    state = _remove_action_input(learner.state, task.obs_dim)
    schedule = [
        (interval, partial(_update_without_action, update)) for interval, update in learner.schedule
    ]
    return replace(learner, state=state, schedule=schedule)


def measure_holdout_td_errors(context: StageContext) -> StageGenerator:
    """Measure both retrained critics' TD errors on the held-out episodes."""
    columns, _ = load_shared_columns(context)
    settings = context.node.settings
    episode_indices = _get_episode_indices(columns["end"] > 0)  # "end" flags an episode's last row
    holdout_mask = _is_held_out(episode_indices)
    holdout_episodes = episode_indices[holdout_mask]
    holdout_columns = {name: np.asarray(column[holdout_mask]) for name, column in columns.items()}
    is_last_row = np.diff(holdout_episodes, append=-1) != 0
    holdout_columns["end"][is_last_row] = 1  # a block of rows may stop inside an episode

    # The other parents are those of the critic's own stage, such as the BC policy.
    learner_parent_roles = context.parents.keys() - {"dataset", "seeing", "blind"}
    parent_weights = {role: load_parent_weights(context, role) for role in learner_parent_roles}
    learner, rng = preprocessing.create_learner(
        settings["learner"], holdout_columns, settings, parent_weights, context.node.rng_seed
    )
    hyperparameters = Trainer(learner, settings).hyper
    learner_states = [
        learner.state | load_parent_weights(context, role) for role in ("seeing", "blind")
    ]

    # Each group consists of whole episodes, since adjacent rows' errors are correlated.
    _, episode_ranks = np.unique(holdout_episodes, return_inverse=True)
    group_count = min(MAX_EPISODE_GROUPS, episode_ranks.max() + 1)
    td_errors = np.empty((group_count, len(learner_states)))
    for group in range(group_count):
        group_rows = np.flatnonzero(episode_ranks % group_count == group)
        batch_indices = rng.choice(group_rows, ROWS_PER_GROUP)
        batch = {name: column[batch_indices] for name, column in learner.data.items()}
        noise = torch.from_numpy(rng.standard_normal((ROWS_PER_GROUP, learner.noise), np.float32))
        td_errors[group] = [
            _compute_td_loss(learner, state, batch, noise, hyperparameters)
            for state in learner_states
        ]
        yield group / group_count  # the completed fraction of the stage
    td_errors = np.maximum(td_errors, np.finfo(np.float32).tiny)  # keeps the ratio finite
    return StageResult(metadata=_summarise_td_errors(td_errors, rng))


def _get_episode_indices(ends: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return each row's episode index, or its block index if there are too few episodes."""
    if ends.sum() < MIN_EPISODES:
        return np.arange(len(ends)) * MIN_EPISODES // len(ends)
    return episodes.get_episode_indices(torch.from_numpy(ends)).numpy()


def _is_held_out(episode_indices: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.equal(episode_indices % HOLDOUT_INTERVAL, HOLDOUT_INTERVAL - 1)


def _update_without_action(
    update: Update, state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    changes, metrics = update(state, batch, noise, hyper)
    return _remove_action_input(changes, obs_dim=batch["obs"].shape[-1]), metrics


def _remove_action_input(state: State, obs_dim: int) -> State:
    """Return `state` with critics that ignore the action.

    An MLP's first-layer weights on the action are set to zero. A module has no known first layer,
    so its action input is replaced by zeros.
    """
    masked_state = dict(state)
    for name in state.keys() & {"critic", "critic_target"}:
        architecture = get_architecture(state[name])
        if isinstance(architecture, ModuleGraph):
            masked_state[name] = Network(state[name], replace(architecture, zeroed_input=1))
            continue
        input_weights, *other_params = state[name]
        is_obs_input = torch.arange(input_weights.shape[-2], device=input_weights.device) < obs_dim
        masked_state[name] = Network(
            [input_weights * is_obs_input[:, None], *other_params], architecture
        )
    return masked_state


def _compute_td_loss(
    learner: Learner, state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> float:
    """Return the `td_loss` metric of the first of the learner's updates that logs one."""
    update_metrics = (update(state, batch, noise, hyper)[1] for _, update in learner.schedule)
    return next(metrics["td_loss"] for metrics in update_metrics if "td_loss" in metrics).item()


def _summarise_td_errors(
    td_errors: NDArray[np.float64], rng: np.random.Generator
) -> HoldoutErrorFacts:
    """Average and bootstrap `td_errors`, of shape (group_count, 2): with and without the action."""
    group_count = len(td_errors)
    resample_indices = rng.integers(group_count, size=(BOOTSTRAP_RESAMPLES, group_count))
    resampled_means = td_errors[resample_indices].mean(1)
    means_with_action, means_without_action = resampled_means.T
    ratios = means_without_action / means_with_action
    ratio_low, ratio_high = np.percentile(ratios, [2.5, 97.5])
    error_with_action, error_without_action = td_errors.mean(0)
    return HoldoutErrorFacts(
        seeing_error=float(error_with_action),
        blind_error=float(error_without_action),
        blind_ratio_low=float(ratio_low),
        blind_ratio_high=float(ratio_high),
    )
