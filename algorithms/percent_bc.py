"""Percentile BC (Chen et al., 2021): behaviour cloning on the episodes with the highest returns."""

import torch

from offsweep.algorithms import episodes, phased
from offsweep.algorithms.learner import Learner, Task


def build_percent_bc_learner(task: Task) -> Learner:
    """Keep the best `fraction` of the episodes by undiscounted return, and at least one."""
    episode_indices = episodes.get_episode_indices(task.ends)
    returns = episode_indices.bincount(task.data["reward"].double())
    kept_count = max(1, int(task.settings["fraction"] * len(returns)))
    kept_episodes = returns.argsort(descending=True, stable=True)[:kept_count]
    return phased.build_bc_learner(task.select_rows(torch.isin(episode_indices, kept_episodes)))
