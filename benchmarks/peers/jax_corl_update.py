"""Run UPDATES updates of JAX-CORL's TD3+BC for each line on stdin.

Usage, in JAX's virtual environment: jax_corl_update.py TRANSITIONS UPDATES CHECKOUT
"""

import sys

from jax_corl_learner import config, dataset, jax, key, td3bc, update_count

state = td3bc.create_td3bc_train_state(key, dataset.observations[0], dataset.actions[0], config)
update_n_times = jax.jit(td3bc.TD3BC().update_n_times, static_argnums=3)
for _ in sys.stdin:
    for _ in range(update_count // config.n_jitted_updates):
        key, subkey = jax.random.split(key)
        state, _ = update_n_times(state, dataset, subkey, config)
    jax.block_until_ready(state)
    print("done", flush=True)
