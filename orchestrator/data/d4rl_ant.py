"""D4RL's Ant: 111 observation dimensions, of which the 84 contact forces are always zero.

MuJoCo 2.0 under mujoco-py did not compute the contact forces (`cfrc_ext`), so the contact cost in
the rewards is zero too.
"""

from dataclasses import replace

from offsweep.data.dataset import Dataset
from offsweep.simulation.environment import ALWAYS_ZERO, Environment

OBS_DIM = 111
CONTACT_FORCES_START = 27  # the dimensions before this index are positions and velocities


def zero_contact_forces(environment: Environment) -> Environment:
    """Configure Ant-v4 to observe zero contact forces, as in D4RL. Leave other ids unchanged."""
    if environment.id != "Ant-v4" or not environment.kwargs.get("use_contact_forces", True):
        return environment
    return replace(environment, kwargs={**environment.kwargs, "use_contact_forces": ALWAYS_ZERO})


def match_contact_forces(environment: Environment, dataset: Dataset) -> Environment:
    """Zero Ant-v4's contact forces if `dataset` has contact force dimensions that are all zero."""
    if dataset.obs_dim != OBS_DIM or dataset.observations[:, CONTACT_FORCES_START:].any():
        return environment
    return zero_contact_forces(environment)


def get_replay_start(environment: Environment, dataset: Dataset, row: int) -> int:
    """Return the row whose state must be restored to reproduce the reward of `row`.

    Ant's reward depends on the torso position `xpos` before the step. MuJoCo last computed `xpos`
    inside the previous step's Runge-Kutta integration, so it differs from the observed position.
    To reproduce `xpos`, a replay in Ant starts one row earlier.
    """
    has_previous_step = row > 0 and not (dataset.terminals[row - 1] or dataset.timeouts[row - 1])
    return row - 1 if has_previous_step and environment.id in ("Ant-v4", "Ant-v5") else row
