"""Reading the actor of a Stable-Baselines3 zip, from disk or from the Hugging Face Hub.

The zip's `:serialized:` fields are pickles, and are never loaded.
"""

import io
import json
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from offsweep.core.errors import InputError
from offsweep.data.collection import vec_normalize
from offsweep.policy import Normalizer, Policy
from offsweep.simulation.environment import Spaces

MAX_UNCOMPRESSED_BYTES = 2**30
# With generalised state-dependent exploration (gSDE), Stable-Baselines3 clips the action's mean to
# ±`clip_mean` before the tanh. This is that argument's default.
DEFAULT_CLIP_MEAN = 2.0
RELU_CLASS_SUFFIX = "activation.ReLU'"  # the zip records `activation_fn` as the class's repr


def read_actor(path: Path, spaces: Spaces) -> Policy:
    """Return a SAC, TQC or TD3 agent's deterministic policy, scaled to the bounds in `spaces`."""
    agent_data, state_dict = _read_archive(path)
    vec_normalize.check_raw_observations(agent_data)
    policy_kwargs = agent_data.get("policy_kwargs") or {}
    activation = str(policy_kwargs.get("activation_fn", RELU_CLASS_SUFFIX))
    if RELU_CLASS_SUFFIX not in activation:
        raise InputError(f"the agent's activation_fn is {activation}; only ReLU is supported")
    if any(name.startswith("actor.features_extractor.") for name in state_dict):
        raise InputError("the agent has a feature extractor; only MlpPolicy is supported")

    # TD3's whole actor is the Sequential `mu`. SAC's and TQC's is the Sequential `latent_pi`, then
    # `mu`, which is a Linear or, with gSDE, a Sequential of a Linear and a Hardtanh.
    trunk_layers = _list_sequential_layers(state_dict, "actor.latent_pi")
    head_layers = _list_sequential_layers(state_dict, "actor.mu")
    has_gsde_hardtanh = "actor.log_std" in state_dict and bool(head_layers)
    if not head_layers:
        if "actor.mu.weight" not in state_dict:
            raise InputError("the file is not a SAC, TQC or TD3 agent")
        head_layers = ["actor.mu"]
    params = [
        np.ascontiguousarray(state_dict[f"{layer}.{param_name}"].numpy().T, np.float32)
        for layer in trunk_layers + head_layers
        for param_name in ("weight", "bias")
    ]
    normalizer = Normalizer.from_action_bounds(
        len(params[0]), spaces.action_low, spaces.action_high
    )
    pre_tanh_limit = (
        float(policy_kwargs.get("clip_mean", DEFAULT_CLIP_MEAN)) if has_gsde_hardtanh else np.inf
    )
    return Policy(params, normalizer, pre_tanh_limit)


def download_agent(repo_id: str) -> Path:
    """Download the agent's zip from the Hub repository `owner/name`, and return its local path."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise InputError(
            "an hf: policy needs the `hub` extra; install it with: pip install huggingface_hub"
        ) from None
    try:
        filenames = hub.list_repo_files(repo_id)
        vec_normalize.check_no_statistics_files(filenames)
        # An upload from the RL Zoo also has a zip of training metrics, which is not an agent.
        zip_names = [
            name for name in filenames if name.endswith(".zip") and name != "train_eval_metrics.zip"
        ]
        preferred_name = f"{repo_id.partition('/')[2]}.zip".lower()
        zip_names = [name for name in zip_names if name.lower() == preferred_name] or zip_names
        if len(zip_names) != 1:
            raise InputError(
                f"the repository has {len(zip_names)} zip files, but should have one; "
                "download the agent's zip, and give its path"
            )
        return Path(hub.hf_hub_download(repo_id, zip_names[0]))
    except InputError:
        raise
    except Exception as error:  # the Hub client and its HTTP library share no exception class
        raise InputError(f"the agent cannot be downloaded: {error}") from None


def _list_sequential_layers(param_names: Iterable[str], module_name: str) -> list[str]:
    """Return the names of the layers with weights in the Sequential `module_name`, in order."""
    pattern = re.compile(rf"(?P<layer>{re.escape(module_name)}\.(?P<index>\d+))\.weight")
    matches = [match for match in map(pattern.fullmatch, param_names) if match]
    matches.sort(key=lambda match: int(match["index"]))
    return [match["layer"] for match in matches]


def _read_archive(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the zip's `data` JSON and the state dict in its `policy.pth`."""
    import torch

    try:
        with zipfile.ZipFile(path) as archive:
            _check_uncompressed_size([archive.getinfo("data"), archive.getinfo("policy.pth")])
            agent_data = json.loads(archive.read("data"))
            weights_file = io.BytesIO(archive.read("policy.pth"))
        if zipfile.is_zipfile(weights_file):  # torch.save's format is itself a zip
            _check_uncompressed_size(zipfile.ZipFile(weights_file).infolist())
        weights_file.seek(0)
    except (zipfile.BadZipFile, KeyError, json.JSONDecodeError) as error:
        raise InputError(
            f"the file is truncated, or not a Stable-Baselines3 zip: {error}"
        ) from None
    try:
        return agent_data, dict(torch.load(weights_file, weights_only=True, map_location="cpu"))
    except Exception:
        raise InputError(
            "the zip's policy.pth is corrupt, or contains pickled objects other than tensors"
        ) from None


def _check_uncompressed_size(members: list[zipfile.ZipInfo]) -> None:
    if sum(member.file_size for member in members) > MAX_UNCOMPRESSED_BYTES:
        raise InputError(
            f"the zip's uncompressed size exceeds {MAX_UNCOMPRESSED_BYTES // 2**30} GiB, "
            "the limit for a policy"
        )
