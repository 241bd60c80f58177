"""Loading a behaviour policy from a built-in name, a file or the Hugging Face Hub."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from offsweep.core.errors import InputError, format_suggestion, prefix_errors
from offsweep.data.collection import sb3, vec_normalize
from offsweep.policy import PARAM_PREFIXES_BY_FORMAT, Policy
from offsweep.simulation.environment import Environment, Spaces


def list_builtin_policies() -> dict[str, Path]:
    """Return the files of the built-in policies by name. They generate the `det:` datasets."""
    directory = Path(str(resources.files(__package__)), "policies")
    return {path.stem: path for path in sorted(directory.glob("*.safetensors"))}


def read_policy_metadata(path: Path) -> dict[str, Any]:
    """Return a policy file's metadata. Raise InputError if its format is not supported."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata: dict[str, Any] = json.loads(file.metadata()["offsweep"])
        version = metadata["format"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(
            "the file is neither an offsweep policy nor a Stable-Baselines3 .zip"
        ) from None
    if version not in list(PARAM_PREFIXES_BY_FORMAT):
        raise InputError(
            f"the policy has format version {version}, but only versions up to "
            f"{max(PARAM_PREFIXES_BY_FORMAT)} are supported; upgrade offsweep to open it"
        )
    return metadata


def load_policy(name: str, environment: Environment) -> Policy:
    """Read the policy `name` with `read_policy`, and check it against `environment`."""
    policy = read_policy(name, environment.get_spaces())
    with prefix_errors(name):
        check_policy_compatible(policy, environment)
    return policy


def read_policy(name: str, spaces: Spaces) -> Policy:
    """Read a built-in policy, a policy file, a Stable-Baselines3 zip, or `hf:owner/name`.

    `spaces` supplies the action bounds for a Stable-Baselines3 zip, and is otherwise unused.
    """
    with prefix_errors(name):
        if name.startswith("hf:"):
            zip_path = sb3.download_agent(name.removeprefix("hf:"))
            return sb3.read_actor(zip_path, spaces)
        builtin_paths = list_builtin_policies()
        path = builtin_paths.get(name, Path(name).expanduser())
        if not path.is_file():
            suggestion = format_suggestion(name, builtin_paths)
            raise InputError(f"there is no such file or built-in policy; {suggestion}")
        if path.suffix.lower() == ".zip":
            vec_normalize.check_no_statistics_files(vec_normalize.list_neighbouring_files(path))
            return sb3.read_actor(path, spaces)
        read_policy_metadata(path)  # validates the file format
        policy = Policy.from_bytes(path.read_bytes())
        if policy.architecture:
            _check_architecture(policy)
        return policy


def _check_architecture(policy: Policy) -> None:
    """Raise InputError if the architecture in a policy's file cannot be run with its weights."""
    try:
        policy(np.zeros(policy.obs_dim))
    except Exception as error:
        raise InputError(f"the policy's architecture is invalid: {error}") from None


def check_policy_compatible(policy: Policy, environment: Environment) -> None:
    """Raise InputError unless `policy` has the dimensions of `environment` and finite weights."""
    spaces = environment.get_spaces()
    obs_dim, action_dim = policy.obs_dim, policy.action_dim
    if (obs_dim, action_dim) != (spaces.obs_dim, spaces.action_dim):
        raise InputError(
            f"the policy has observation size {obs_dim} and action size {action_dim}, but "
            f"{environment.id} has {spaces.obs_dim} and {spaces.action_dim}"
        )
    if not all(np.isfinite(param).all() for param in policy.params):
        raise InputError("the policy's weights are not all finite")
