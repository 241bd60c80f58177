"""Run UPDATES updates of CORL's torch code for each line on stdin.

Usage: corl_update.py TRANSITIONS UPDATES cql|edac|awac|percent_bc CHECKOUT
"""

import sys
from pathlib import Path

import numpy as np
from checkouts import import_peer_module
from torch.optim import Adam

OBS_DIM, ACTION_DIM = 17, 6  # HalfCheetah's
DIMS = OBS_DIM, ACTION_DIM
BATCH_SIZE, HIDDEN_SIZE, LEARNING_RATE = 256, 256, 3e-4

row_count, update_count = map(int, sys.argv[1:3])
algorithm_name, checkout = sys.argv[3:]
module_name = "any_percent_bc" if algorithm_name == "percent_bc" else algorithm_name
corl = import_peer_module(Path(checkout, "algorithms/offline"), module_name, "tqdm")


def add_optimisers(*networks):
    """Yield each network, followed by its optimiser."""
    for network in networks:
        yield network
        yield Adam(network.parameters(), LEARNING_RATE)


if algorithm_name == "cql":
    critics = [corl.FullyConnectedQFunction(*DIMS) for _ in range(2)]
    arguments = add_optimisers(*critics, corl.TanhGaussianPolicy(*DIMS, max_action=1.0))
    update = corl.ContinuousCQL(*arguments, target_entropy=-ACTION_DIM, bc_steps=0).train
elif algorithm_name == "edac":
    critics = corl.VectorizedCritic(*DIMS, HIDDEN_SIZE, num_critics=10)
    update = corl.EDAC(*add_optimisers(corl.Actor(*DIMS, HIDDEN_SIZE), critics)).update
elif algorithm_name == "awac":
    critics = [corl.Critic(*DIMS, HIDDEN_SIZE) for _ in range(2)]
    arguments = add_optimisers(corl.Actor(*DIMS, HIDDEN_SIZE), *critics)
    update = corl.AdvantageWeightedActorCritic(*arguments).update
else:
    row_count //= 10  # the selected episodes
    update = corl.BC(1.0, *add_optimisers(corl.Actor(*DIMS, max_action=1.0))).train

rng = np.random.default_rng(0)
row_shapes = {
    "observations": [OBS_DIM],
    "next_observations": [OBS_DIM],
    "actions": [ACTION_DIM],
    "rewards": [],
}
columns = {name: rng.uniform(-1, 1, (row_count, *shape)) for name, shape in row_shapes.items()}
replay_buffer = corl.ReplayBuffer(*DIMS, row_count)
replay_buffer.load_d4rl_dataset(columns | {"terminals": np.zeros(row_count)})
for _ in sys.stdin:
    for _ in range(update_count):
        update(replay_buffer.sample(BATCH_SIZE))
    print("done", flush=True)
