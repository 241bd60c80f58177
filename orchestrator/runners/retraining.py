"""Retraining a finished stage on a subset of its dataset, for `diagnose` and `ope`."""

from torch import Tensor

from offsweep.algorithms.learner import Learner, Task
from offsweep.planning.registry import import_stage_function


def build_subset_learner(task: Task, row_mask: Tensor) -> Learner:
    """Build the learner whose stage id is `task.settings["learner"]`, on a subset of the rows.

    `row_mask` has shape (row_count,), and is True on the rows to train on.
    """
    build_learner = import_stage_function(task.settings["learner"])
    learner: Learner = build_learner(task.select_rows(row_mask))
    return learner
