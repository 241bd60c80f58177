"""Run UPDATES updates of a population of JAX-CORL's TD3+BC learners for each line on stdin.

Usage, in JAX's virtual environment: jax_corl_population.py TRANSITIONS UPDATES CHECKOUT MEMBERS
"""

import os
import sys

member_count = int(sys.argv.pop())
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # offsweep uses the same GPU
from jax_corl_learner import config, dataset, jax, td3bc, update_count  # noqa: E402


def create_state(key):
    return td3bc.create_td3bc_train_state(key, dataset.observations[0], dataset.actions[0], config)


def train_member(state, key, data):
    def apply_updates(state, key):
        return td3bc.TD3BC.update_n_times(state, data, key, config)

    keys = jax.random.split(key, update_count // config.n_jitted_updates)
    return jax.lax.scan(apply_updates, state, keys)


keys = jax.random.split(jax.random.PRNGKey(0), member_count)
states = jax.vmap(create_state)(keys)
train_population = jax.jit(jax.vmap(train_member, in_axes=(0, 0, None)))
for _ in sys.stdin:
    states, _ = jax.block_until_ready(train_population(states, keys, dataset))
    print("done", flush=True)
