"""Compare the results of BEAR, IQL and FQE with d3rlpy's, on the same dataset and step budget.

Each policy's mean action is scored in the same simulator. Both FQE implementations evaluate
d3rlpy's IQL policies. The comparison takes about an hour on one core, and its finished results are
cached in --out.
"""

import argparse
import subprocess
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch

import offsweep
from benchmarks.learners import FQE_GAMMA, create_fqe_stage
from benchmarks.timing import PEERS_DIRECTORY, run_on_one_core
from offsweep.algorithms import episodes, fqe
from offsweep.algorithms.networks import act
from offsweep.algorithms.trainer import Trainer
from offsweep.compilation import inductor
from offsweep.data.sources import resolve_source
from offsweep.policy import Policy
from offsweep.runners import preprocessing
from offsweep.simulation.simulator import Simulator

DATASET = {"ref": "det:halfcheetah-medium", "transitions": 100_000, "noise": 0.1}
DATASET_FILENAME = "dataset.npz"
STEP_COUNT = 10_000
SEED_COUNT = 3
EPISODE_COUNT = 10


def compute_fqe_value(
    actor_params: list[np.ndarray], columns: preprocessing.TrainingColumns, seed: int
) -> float:
    """Train offsweep's FQE for the actor, and return its mean Q value at the initial states."""
    stage = create_fqe_stage(steps=STEP_COUNT)
    actor = [torch.from_numpy(param) for param in actor_params]
    parent_states = {"policy": {"actor": actor}}
    learner, rng = preprocessing.create_learner(
        stage.learner, columns, stage.settings, parent_states, seed
    )
    trainer = Trainer(learner, stage.settings, inductor.compile_step)
    trainer.run_steps(STEP_COUNT, rng)

    is_episode_end = torch.from_numpy(columns["end"] > 0)
    timesteps = episodes.get_timesteps(is_episode_end)
    initial_obs = learner.data["obs"][timesteps == 0]
    actions = act(actor, initial_obs)
    remaining_fraction = torch.ones(len(initial_obs))  # FQE's input `remaining` is 1 at t = 0
    q = fqe.compute_q(trainer.state["q_target"], initial_obs, remaining_fraction, actions)
    value_scale = trainer.state["unit"][0]
    return (q.mean() * value_scale).item()


def run_d3rlpy(
    interpreter: str, cache_directory: Path, algorithm: str, seed: int
) -> list[np.ndarray]:
    """Return d3rlpy's actor parameters or FQE value, training only if they are not cached."""
    result_path = cache_directory / f"{algorithm}-{STEP_COUNT}-{seed}.npz"
    if not result_path.exists():
        script = PEERS_DIRECTORY / "d3rlpy_train.py"
        dataset_path = cache_directory / DATASET_FILENAME
        arguments = [script, dataset_path, algorithm, STEP_COUNT, seed, result_path]
        subprocess.run([interpreter, *map(str, arguments)], check=True)
    return list(np.load(result_path).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy", required=True, help="a Python interpreter that has d3rlpy")
    parser.add_argument("--out", type=Path, default=Path("build/agreement"))
    args = parser.parse_args()

    source = resolve_source(DATASET)
    assert source.environment and source.reference_returns
    dataset = source.load_dataset()
    columns, normalizer = preprocessing.preprocess_dataset(
        dataset, normalise=True, std_epsilon=1e-3
    )
    args.out.mkdir(parents=True, exist_ok=True)
    np.savez(
        args.out / DATASET_FILENAME,
        observations=columns["obs"],
        actions=columns["action"],
        rewards=columns["reward"],
        terminals=dataset.terminals,
        timeouts=dataset.timeouts,
    )

    spec = {
        "datasets": [DATASET],
        "seeds": SEED_COUNT,
        "steps": STEP_COUNT,
        "snapshots": 0,
        "algorithms": {"iql": {"reward_scale": 1, "lr_schedule": "constant"}, "bear": {}},
    }
    runs = offsweep.sweep(spec, args.out / "store", cpus=1).runs
    results: dict[str, list[float]] = defaultdict(list)  # row label → one number per seed
    for algorithm, scores in runs.groupby("algorithm")["score"]:
        results[f"{algorithm}, offsweep"] = list(scores)

    # `peers/d3rlpy_train.py` defines the variants "bear-high-alpha" and "fqe-fast-target".
    for algorithm, seed in [*product(["iql", "bear"], range(SEED_COUNT)), ("bear-high-alpha", 0)]:
        actor_params = run_d3rlpy(args.d3rlpy, args.out, algorithm, seed)
        policy = Policy(actor_params, normalizer)
        with Simulator(source.environment) as simulator:
            rollouts = simulator.generate_episodes(policy, rng_seed=0, episode_count=EPISODE_COUNT)
            episode_rewards = [episode.rewards for episode in rollouts]
        mean_return = float(np.mean([sum(rewards) for rewards in episode_rewards]))
        results[f"{algorithm}, d3rlpy"].append(source.reference_returns.compute_score(mean_return))
        if algorithm != "iql":
            continue
        results["value, offsweep fqe"].append(compute_fqe_value(actor_params, columns, seed))
        discounted_returns = [
            rewards @ FQE_GAMMA ** np.arange(len(rewards)) for rewards in episode_rewards
        ]
        results["value, simulator"].append(float(np.mean(discounted_returns)))
        for estimator in "fqe", "fqe-fast-target":
            [value] = run_d3rlpy(args.d3rlpy, args.out, estimator, seed)
            results[f"value, d3rlpy {estimator}"].append(float(value))

    dataset_score = source.reference_returns.compute_score(dataset.mean_return)
    print(f"\nThe dataset's normalised score is {dataset_score:.1f}. Results per seed:")
    for label, values in sorted(results.items()):
        print(f"  {label:<30}", *(f"{value:7.1f}" for value in values))


if __name__ == "__main__":
    run_on_one_core(main)
