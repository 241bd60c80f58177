"""Support for Gymnasium-Robotics, which has the environments of Minari's D4RL suite."""

import io
import re
from contextlib import redirect_stderr
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from offsweep.core.errors import create_missing_extra_error

PACKAGE = "gymnasium_robotics"
ENVIRONMENT_ID_PATTERN = r"(PointMaze_|AntMaze_|AdroitHand|FrankaKitchen-|Fetch|Hand).*"


def is_robotics_id(env_id: str) -> bool:
    return bool(re.fullmatch(ENVIRONMENT_ID_PATTERN, env_id))


def is_robotics_spec(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith(f"{PACKAGE}.")


@cache
def register_environments() -> None:
    """Import the package, which registers its environments. Raise InputError if it is missing."""
    try:
        with redirect_stderr(io.StringIO()):  # it prints a notice about three Adroit tasks
            utilities = import_module(f"{PACKAGE}.utils.mujoco_utils")
    except ImportError:
        raise create_missing_extra_error("gymnasium-robotics", "robotics") from None
    # In version 1.4.2, these four functions compare a joint's type with MuJoCo's enum in a way
    # that fails on MuJoCo 4. MuJoCo's own accessors return the same slices.
    vars(utilities).update(
        get_joint_qpos=lambda _, data, name: data.joint(name).qpos.copy(),
        get_joint_qvel=lambda _, data, name: data.joint(name).qvel.copy(),
        set_joint_qpos=lambda _, data, name, value: setattr(data.joint(name), "qpos", value),
        set_joint_qvel=lambda _, data, name, value: setattr(data.joint(name), "qvel", value),
    )


def remove_temporary_model(base_env: Any) -> None:
    """Delete the model file that each maze writes to the temporary directory, and leaves there."""
    if path := getattr(base_env, "tmp_xml_file_path", None):
        Path(path).unlink(missing_ok=True)


def set_overhead_camera(base_env: Any) -> None:
    """Show the whole of an AntMaze. Its default camera stays where the ant starts."""
    if ant_env := getattr(base_env, "ant_env", None):
        maze = base_env.maze
        size = maze.maze_size_scaling * max(maze.map_length, maze.map_width)
        camera = {"lookat": np.zeros(3), "elevation": -90.0, "distance": 1.2 * size}
        ant_env.mujoco_renderer.default_cam_config = camera
