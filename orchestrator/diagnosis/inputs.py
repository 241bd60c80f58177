"""The inputs that the diagnosis stages share: critic weights, and a sample of dataset rows."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offsweep.algorithms.networks import Params
from offsweep.runners.context import StageContext
from offsweep.runners.preprocessing import TrainingColumns
from offsweep.runners.training_state import load_parent_weights

MAX_SAMPLED_ROWS = 4096
NEGLIGIBLE_DISCOUNT = 0.02  # a return may be truncated at the first t with γᵗ ≤ this value


def load_critics(context: StageContext, role: str = "critic") -> Params:
    """Load the critics of the parent stage in `role`. Axis 0 of each tensor indexes Q₁, Q₂, ….

    Raises ValueError if that stage has no critics.
    """
    weights = load_parent_weights(context, role)
    if "critic" not in weights:
        raise ValueError(f"the parent stage in the role {role!r} stores no network named 'critic'")
    return weights["critic"]


def sample_rows(row_count: int) -> NDArray[np.int64]:
    """Sample sorted row indices. The seed is fixed, so a dataset's critics get the same rows."""
    sample_size = min(row_count, MAX_SAMPLED_ROWS)
    rng = np.random.default_rng(seed=0)
    return np.sort(rng.choice(row_count, sample_size, replace=False))


def get_critic_inputs(columns: TrainingColumns, rows: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
    """Return the normalised observations and actions at the row indices `rows`."""
    return torch.tensor(columns["obs"][rows]), torch.tensor(columns["action"][rows])


def compute_truncation_horizon(gamma: float, max_steps: int) -> int:
    """Return the smallest t with γᵗ ≤ NEGLIGIBLE_DISCOUNT, or `max_steps` if that is smaller."""
    if gamma == 0:
        return 1
    if gamma == 1:
        return max_steps
    horizon = int(np.ceil(np.log(NEGLIGIBLE_DISCOUNT) / np.log(gamma)))
    return min(max_steps, horizon)
