"""Detecting a Stable-Baselines3 agent that was trained under `VecNormalize`.

Such an agent's actor takes normalised observations. Their mean and variance (the statistics) are in
a pickle, which is never loaded, so the agent is rejected.
"""

import base64
import pickletools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from offsweep.core.errors import InputError

# vecnormalize.pkl (RL Zoo), vec_normalize.pkl (the Hugging Face Hub),
# PREFIX_vecnormalize_N_steps.pkl (CheckpointCallback) and obs_rms.pkl (older RL Zoo versions).
STATISTICS_FILENAME_PATTERN = re.compile(
    r"(vec[_-]?norm|obs_rms)[^/]*\.(pkl|pickle)$", re.IGNORECASE
)
REJECTION_REASON = "its actor takes normalised observations, whose statistics are in a pickle"
REJECTION_ADVICE = "a pickle is never loaded, so collect the dataset with Stable-Baselines3"


def list_neighbouring_files(zip_path: Path) -> list[str]:
    """List the files beside `zip_path`, and one level down, where the RL Zoo keeps statistics.

    A subdirectory that holds a zip is skipped, because it belongs to another agent.
    """
    paths: list[Path] = []
    for directory in {zip_path.parent.resolve(), zip_path.resolve().parent}:  # two for a symlink
        nested_paths = list(directory.glob("*/*"))
        other_agent_directories = {
            path.parent for path in nested_paths if path.suffix.lower() == ".zip"
        }
        paths += directory.glob("*")
        paths += [path for path in nested_paths if path.parent not in other_agent_directories]
    return sorted(path.as_posix() for path in paths)


def check_no_statistics_files(filenames: Iterable[str]) -> None:
    """Raise InputError if one of `filenames` is named like a VecNormalize statistics file."""
    for filename in filter(STATISTICS_FILENAME_PATTERN.search, filenames):
        raise InputError(
            f"{filename} shows that the agent was trained under VecNormalize: "
            f"{REJECTION_REASON}; {REJECTION_ADVICE}. If that file belongs to another agent, or "
            "has norm_obs=False, copy the zip to an empty directory and give that path"
        )


def check_raw_observations(agent_data: Mapping[str, Any]) -> None:
    """Raise InputError if the dtypes in the zip's `data` JSON show that `VecNormalize` was used.

    `_last_obs` is the last observation as the agent received it, and `_last_original_obs` is as the
    environment returned it. Their dtypes are equal unless `VecNormalize` cast the first to float32.
    """
    agent_dtype = _find_float_dtype(agent_data.get("_last_obs"))
    environment_dtype = _find_float_dtype(agent_data.get("_last_original_obs"))
    if (agent_dtype, environment_dtype) == ("f4", "f8"):
        raise InputError(
            "the agent's _last_obs is float32 and its _last_original_obs float64, so it was "
            f"trained under VecNormalize: {REJECTION_REASON}; {REJECTION_ADVICE}"
        )


def _find_float_dtype(field: Any) -> str | None:
    """Return a pickled array's dtype, "f4" or "f8". `genops` parses opcodes and executes none."""
    try:
        opcodes = pickletools.genops(base64.b64decode(field[":serialized:"]))
        return next((str(value) for _, value, _ in opcodes if value in ("f4", "f8")), None)
    except (KeyError, TypeError, ValueError):
        return None
