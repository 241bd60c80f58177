"""Imports JAX-CORL's TD3+BC, and creates random data, from TRANSITIONS UPDATES CHECKOUT."""

import sys
from unittest import mock

OBS_DIM, ACTION_DIM = 17, 6  # HalfCheetah's

row_count, update_count, checkout = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
sys.argv[1:] = []  # td3bc parses its config from sys.argv on import
sys.path.insert(0, f"{checkout}/algos")
# td3bc imports these modules, but its update does not use them.
sys.modules |= {name: mock.Mock() for name in ("d4rl", "distrax", "gym", "wandb")}
import jax  # noqa: E402
import td3bc  # noqa: E402

td3bc.nn.LayerNorm = lambda: lambda x: x  # the other implementations have no layer norm
key = jax.random.PRNGKey(0)
config = td3bc.config
obs = jax.random.normal(key, (row_count, OBS_DIM))
actions = jax.random.uniform(key, (row_count, ACTION_DIM))
rewards, next_obs, dones = obs[:, 0], obs[::-1], 0 * obs[:, 0]
dataset = td3bc.Transition(obs, actions, rewards, next_obs, dones)
