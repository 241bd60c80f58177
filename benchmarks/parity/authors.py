"""The EDAC and ReBRAC authors' updates, run on a recording.

No hyperparameter is read from offsweep: each is the authors' default, or a literal.
"""

import pickle
import subprocess
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from benchmarks.parity import replay
from benchmarks.parity.recording import Recording, Result, Step
from benchmarks.peers.checkouts import import_peer_module
from benchmarks.timing import PEERS_DIRECTORY

EDAC_BATCH_KEYS = "observations", "actions", "rewards", "next_observations", "terminals"
EDAC_CRITIC_COUNT = 10
EDAC_NORM_EPSILON = 1e-10


def compute_norm_minus_epsilon(x: torch.Tensor, p: int, dim: int) -> torch.Tensor:
    """Replace `torch.norm`, to cancel the ε in the authors' g / (‖g‖ + ε). offsweep has g / ‖g‖."""
    return torch.linalg.vector_norm(x, p, dim) - EDAC_NORM_EPSILON


def run_edac(recording: Recording, checkout: Path, *, eta: float) -> Result:
    config = import_peer_module(
        checkout, "experiment_configs.configs.q_learning.sac_config", "gtimer"
    )
    obs_dim, action_dim = recording.dims
    variant = {
        "policy_kwargs": {"layer_size": 256, "num_q_layers": 3, "num_p_layers": 3},
        "trainer_kwargs": {"num_qs": EDAC_CRITIC_COUNT, "eta": eta, "target_entropy": -action_dim},
    }
    trainer = config.get_config(variant, None, None, obs_dim, action_dim, None)["trainer"]
    for network in trainer.networks:
        network.double()
    views = {
        **replay.get_rlkit_policy_views(trainer.policy),
        "critic": [[param.data for param in trainer.qfs.parameters()]],
        "critic_target": [[param.data for param in trainer.target_qfs.parameters()]],
        "log_multiplier": [[trainer.log_alpha.data]],
    }

    def run_step(step: Step) -> dict[str, float]:
        batch = dict(zip(EDAC_BATCH_KEYS, replay.get_transitions(step), strict=True))
        trainer.end_epoch(0)  # makes the next update log its statistics
        with (
            replay.inject_noise(*step.noise.chunk(2, dim=1)),
            mock.patch.object(torch, "norm", compute_norm_minus_epsilon),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Using a target size")  # an intended broadcast
            trainer.train_from_torch(batch, indices=None)
        log = trainer.get_diagnostics()
        # `QFs Loss` is per critic and includes the penalty. `Policy Loss` has α = 1.
        losses = {
            "td_loss": EDAC_CRITIC_COUNT * log["QFs Loss"] - eta * log.get("Q Grad Loss", 0),
            "actor_loss": log["Policy Loss"] + (log["Alpha"] - 1) * log["Log Pis Mean"],
            "entropy": -log["Log Pis Mean"],
        }
        return losses | ({"penalty": log["Q Grad Loss"]} if eta else {})

    return replay.replay_steps(recording, views, run_step)


def run_rebrac(recording: Recording, checkout: Path, interpreter: Path) -> Result:
    """Run `rebrac_replay.py` with `interpreter`, which has JAX."""
    weights = {name: list(params) for name, params in recording.initial_weights.items()}
    steps = [(step.batch, step.noise) for step in recording.steps]
    inputs = tree_map_only(torch.Tensor, torch.Tensor.numpy, (weights, steps))
    command = [interpreter, PEERS_DIRECTORY / "rebrac_replay.py", checkout]
    output = subprocess.check_output(command, input=pickle.dumps(inputs))
    losses, arrays = pickle.loads(output)
    return Result(losses, {name: list(map(torch.tensor, arrays[name])) for name in arrays})
