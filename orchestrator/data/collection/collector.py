"""Collecting a dataset on all cores, with a progress bar."""

from pathlib import Path

from rich.console import Console
from rich.progress import Progress
from threadpoolctl import threadpool_limits

from offsweep.algorithms.field_types import Count, NonNegative, NonNegativeInt
from offsweep.core import hardware
from offsweep.core.atomic_files import check_does_not_exist, replace_atomically
from offsweep.core.errors import prefix_errors
from offsweep.core.import_paths import use_import_directory_of
from offsweep.core.progress import run_to_completion
from offsweep.core.validation import validate_arguments
from offsweep.data import d4rl_ant
from offsweep.data.collection.policy_loader import check_policy_compatible, read_policy
from offsweep.data.collection.rollout import RolloutConfig, collect_transitions
from offsweep.data.dataset import Dataset
from offsweep.data.readers import hdf5
from offsweep.simulation.environment import Environment, Physics


@validate_arguments
@use_import_directory_of("env")
def collect(
    env: str,
    policy: str | Path,
    steps: Count,
    out: str | Path,
    *,
    seed: NonNegativeInt = 0,
    noise: NonNegative = 0.0,
    physics: Physics = "current",
) -> Dataset:
    """Roll out a behaviour policy, and write the dataset in D4RL's HDF5 layout.

    Args:
        env: A Gymnasium id, `module:id`, `module:Class` or `file.py:Class`.
        policy: A built-in policy's name, a file from `train_policy`, a Stable-Baselines3 zip, or
            `hf:owner/name` for such a zip on the Hugging Face Hub.
        steps: The number of transitions to collect.
        out: The path of the HDF5 file, which must not exist.
        seed: The seed for the initial states and the action noise.
        noise: The standard deviation of Gaussian action noise, for actions scaled to [−1, 1]. If
            `noise` is positive, the file also holds each action's log-probability.
        physics: "current" for the installed MuJoCo's masses and inertias, or "d4rl" for those of
            MuJoCo before 2.1.1, with which D4RL's datasets were collected.

    Returns:
        The `Dataset` that was written to `out`. `observations`, `actions`, `rewards`,
        `next_observations`, `terminals` and `timeouts` have `steps` rows each, as does `log_probs`,
        which is None if `noise` is 0. `returns` has one value per episode.

    Raises:
        InputError: If an argument is invalid, `out` exists, or the policy cannot be loaded or is
            incompatible with the environment.
    """
    output_path = Path(out).expanduser()
    environment = Environment.from_name(env, physics=physics)
    check_does_not_exist(output_path)
    behaviour_policy = read_policy(str(policy), environment.get_spaces())
    # A policy for D4RL's Ant takes the contact forces as inputs, and expects them to be zero.
    if physics == "d4rl" and behaviour_policy.obs_dim == d4rl_ant.OBS_DIM:
        environment = d4rl_ant.zero_contact_forces(environment)
    with prefix_errors(policy):
        check_policy_compatible(behaviour_policy, environment)
    config = RolloutConfig(behaviour_policy, environment, steps, noise, seed)
    metadata = {
        "env": env,
        "physics": physics,
        "policy": Path(policy).name,
        "seed": seed,
        "noise": noise,
    }
    with replace_atomically(output_path) as temporary_path:
        temporary_path.touch()  # fail before the rollout if the path is not writable
        dataset = collect_with_progress_bar(config)
        hdf5.write_dataset(dataset, temporary_path, metadata)
    return dataset


def collect_with_progress_bar(config: RolloutConfig) -> Dataset:
    """Collect the dataset that `config` describes, with a progress bar if stderr is a terminal."""
    console = Console(stderr=True)
    with (
        threadpool_limits(hardware.THREADS_PER_TRIAL),
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        task_id = progress.add_task(f"Collecting {config.transitions:,} transitions", total=1)
        return run_to_completion(
            collect_transitions(config, max_process_count=hardware.count_usable_cores()),
            lambda fraction: progress.update(task_id, completed=fraction),
        )
