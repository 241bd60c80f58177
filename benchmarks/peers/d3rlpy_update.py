"""Run UPDATES d3rlpy updates for each line on stdin. The default algorithm is TD3+BC.

Usage, in d3rlpy's virtual environment: d3rlpy_update.py TRANSITIONS UPDATES [ALGORITHM]
"""

import sys

import d3rlpy
import numpy as np

OBS_DIM, ACTION_DIM = 17, 6  # HalfCheetah's

row_count, update_count = map(int, sys.argv[1:3])
rng = np.random.default_rng(0)
dataset = d3rlpy.dataset.MDPDataset(
    observations=rng.uniform(-1, 1, (row_count, OBS_DIM)).astype(np.float32),
    actions=rng.uniform(-1, 1, (row_count, ACTION_DIM)).astype(np.float32),
    rewards=rng.uniform(-1, 1, row_count).astype(np.float32),
    terminals=np.zeros(row_count),
    timeouts=np.arange(row_count) % 1000 == 999,
)
three_layers = d3rlpy.models.VectorEncoderFactory([256] * 3)
normalised_layers = d3rlpy.models.VectorEncoderFactory([256] * 3, use_layer_norm=True)
encoders = {"actor_encoder_factory": three_layers, "critic_encoder_factory": three_layers}
configs = {  # with offsweep's network sizes; d3rlpy's default is two layers of 256
    "iql": d3rlpy.algos.IQLConfig(),
    "bear": d3rlpy.algos.BEARConfig(warmup_steps=0),
    "rebrac": d3rlpy.algos.ReBRACConfig(
        actor_encoder_factory=three_layers, critic_encoder_factory=normalised_layers
    ),
    # `alpha_learning_rate=0` fixes the conservative weight, which saves a pass of the critics.
    "cql": d3rlpy.algos.CQLConfig(**encoders, n_action_samples=10, alpha_learning_rate=0),
    "awac": d3rlpy.algos.AWACConfig(**encoders, n_action_samples=1),
    "percent_bc": d3rlpy.algos.BCConfig(),
}
algorithm_name = sys.argv[-1]
batch_size = 1024 if algorithm_name == "rebrac" else 256
algorithm = configs.get(algorithm_name, d3rlpy.algos.TD3PlusBCConfig()).create(device="cpu:0")
algorithm.build_with_dataset(dataset)
if algorithm_name == "fqe":
    algorithm = d3rlpy.ope.FQE(algorithm, d3rlpy.ope.FQEConfig(), device="cpu:0")
    algorithm.build_with_dataset(dataset)
for _ in sys.stdin:
    for _ in range(update_count):
        algorithm.update(dataset.sample_transition_batch(batch_size))
    print("done", flush=True)
