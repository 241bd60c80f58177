"""Run UPDATES updates of the TD3+BC authors' code for each line on stdin.

Usage: td3_bc_update.py TRANSITIONS UPDATES CHECKOUT
"""

import sys

import numpy as np

OBS_DIM, ACTION_DIM = 17, 6  # HalfCheetah's

row_count, update_count, checkout = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
sys.path.insert(0, checkout)
from TD3_BC import TD3_BC  # noqa: E402
from utils import ReplayBuffer  # noqa: E402

rng = np.random.default_rng(0)
column_dims = {
    "observations": OBS_DIM,
    "next_observations": OBS_DIM,
    "actions": ACTION_DIM,
    "rewards": 1,
}
columns = {
    name: rng.uniform(-1, 1, (row_count, dim)).astype(np.float32)
    for name, dim in column_dims.items()
}
replay_buffer = ReplayBuffer(OBS_DIM, ACTION_DIM)
replay_buffer.convert_D4RL(columns | {"terminals": np.zeros(row_count, np.float32)})
agent = TD3_BC(OBS_DIM, ACTION_DIM, max_action=1.0)
for _ in sys.stdin:
    for _ in range(update_count):
        agent.train(replay_buffer)
    print("done", flush=True)
