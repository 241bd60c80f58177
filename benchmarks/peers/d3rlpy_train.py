"""Train one d3rlpy algorithm, and save its policy's parameters or, for FQE, its value estimate.

Usage, in d3rlpy's virtual environment: d3rlpy_train.py DATASET ALGORITHM STEPS SEED OUTPUT
FQE evaluates the IQL policy of the same steps and seed, which must be in OUTPUT's directory.
"""

import sys
from pathlib import Path

import d3rlpy
import numpy as np
import torch

dataset_path, algorithm_name, output_path = sys.argv[1], sys.argv[2], Path(sys.argv[5])
step_count, seed = int(sys.argv[3]), int(sys.argv[4])
dataset = d3rlpy.dataset.MDPDataset(**np.load(dataset_path))
d3rlpy.seed(seed)


def train_algorithm(algorithm):
    algorithm.build_with_dataset(dataset)
    for _ in range(step_count):
        algorithm.update(dataset.sample_transition_batch(256))


def get_mean_network_params(algorithm):
    """Return the parameters that determine the Gaussian policy's mean action."""
    state_dict = algorithm.impl.policy.state_dict()
    return [param for key, param in state_dict.items() if "logstd" not in key]


# BEAR's default warm-up, 40,000 updates, is longer than these runs.
algorithm_configs = {
    "iql": d3rlpy.algos.IQLConfig(),
    "bear": d3rlpy.algos.BEARConfig(warmup_steps=step_count // 2),
    # `initial_alpha` is the initial Lagrange multiplier of the MMD constraint.
    "bear-high-alpha": d3rlpy.algos.BEARConfig(warmup_steps=step_count // 2, initial_alpha=1e4),
}
fqe_configs = {
    "fqe": d3rlpy.ope.FQEConfig(),
    "fqe-fast-target": d3rlpy.ope.FQEConfig(learning_rate=3e-4, target_update_interval=20),
}
if algorithm_name in algorithm_configs:
    algorithm = algorithm_configs[algorithm_name].create(device="cpu:0")
    train_algorithm(algorithm)
    np.savez(output_path, *[param.numpy().T for param in get_mean_network_params(algorithm)])
else:
    policy = algorithm_configs["iql"].create(device="cpu:0")
    policy.build_with_dataset(dataset)
    saved_params = np.load(output_path.with_name(f"iql-{step_count}-{seed}.npz")).values()
    for param, saved_param in zip(get_mean_network_params(policy), saved_params, strict=True):
        param.copy_(torch.from_numpy(saved_param.T))
    fqe = d3rlpy.ope.FQE(policy, fqe_configs[algorithm_name], device="cpu:0")
    train_algorithm(fqe)
    initial_obs = np.stack([episode.observations[0] for episode in dataset.episodes])
    initial_values = fqe.predict_value(initial_obs, policy.predict(initial_obs))
    np.savez(output_path, initial_values.mean())
