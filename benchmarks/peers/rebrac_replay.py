"""Run the ReBRAC authors' updates in float64, on the given weights, batches and noise.

Usage, in JAX's virtual environment: rebrac_replay.py CHECKOUT
stdin is a pickle of (weights, [(batch, noise), ...]), and stdout a pickle of (losses, weights).
"""

import pickle
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import optax
from checkouts import import_peer_module

ACTOR_BETA, CRITIC_BETA = 0.05, 0.1  # in the authors' config for walker2d-medium-v2
BATCH_KEYS = {  # the authors' → offsweep's
    "states": "obs",
    "actions": "action",
    "rewards": "reward",
    "next_states": "next_obs",
    "next_actions": "next_action",
    "dones": "terminal",
}

jax.config.update("jax_enable_x64", True)
stub_names = "distrax", "src.utils.buffer", "src.utils.common"
rebrac = import_peer_module(Path(sys.argv[1]), "src.algorithms.rebrac", *stub_names)
config = rebrac.Config()
weights, steps = pickle.load(sys.stdin.buffer)
key = jax.random.PRNGKey(0)


class Metrics(NamedTuple):
    """Replaces the authors' accumulator, and keeps one update's values."""

    values: dict

    def update(self, values):
        return Metrics(self.values | values)


def get_param_index(path):
    """Return a key that sorts Flax's parameter paths in offsweep's order."""
    *_, layer_name, param_name = (entry.key for entry in path)
    layer_kind, layer_number = layer_name.split("_")
    return int(layer_number), layer_kind == "LayerNorm", param_name == "bias"


def flatten_params(params):
    leaves = jax.tree.leaves_with_path(params)
    return [np.array(leaf) for _, leaf in sorted(leaves, key=lambda item: get_param_index(item[0]))]


def create_train_state(name, module, learning_rate, *inputs):
    template = module.init(key, *inputs)
    indices = sorted(get_param_index(path) for path, _ in jax.tree.leaves_with_path(template))

    def unflatten_params(arrays):
        arrays_by_index = dict(zip(indices, map(jax.numpy.asarray, arrays), strict=True))
        return jax.tree.map_with_path(
            lambda path, _: arrays_by_index[get_param_index(path)], template
        )

    return rebrac.CriticTrainState.create(  # `ActorTrainState` has the same fields
        apply_fn=module.apply,
        params=unflatten_params(weights[name]),
        target_params=unflatten_params(weights[f"{name}_target"]),
        tx=optax.adam(learning_rate),
    )


@jax.jit(static_argnames="updates_actor")
def run_step(actor, critic, batch, noise, updates_actor):
    arguments = {
        "batch": {peer_key: batch[name] for peer_key, name in BATCH_KEYS.items()},
        "metrics": Metrics({}),
        "actor_bc_coef": ACTOR_BETA,
        # The authors drop a truncated episode's last row, which offsweep keeps without a penalty.
        "critic_bc_coef": CRITIC_BETA * batch["has_next"].astype(float),
        **{name: getattr(config, name) for name in ("gamma", "tau", "policy_noise", "noise_clip")},
    }
    with mock.patch.object(jax.random, "normal", return_value=noise):
        if updates_actor:
            return rebrac.update_td3(
                key, actor, critic, normalize_q=config.normalize_q, **arguments
            )
        return rebrac.update_td3_no_targets(key, actor, critic, **arguments)


obs, action = steps[0][0]["obs"], steps[0][0]["action"]
actor_module = rebrac.DetActor(
    action.shape[1], config.hidden_dim, config.actor_ln, config.actor_n_hiddens
)
critic_module = rebrac.EnsembleCritic(
    config.hidden_dim, 2, config.critic_ln, config.critic_n_hiddens
)
actor = create_train_state("actor", actor_module, config.actor_learning_rate, obs)
critic = create_train_state("critic", critic_module, config.critic_learning_rate, obs, action)
losses = {"td_loss": [], "actor_loss": [], "bc_loss": []}
# The authors count steps from 0, so their actor is updated one step earlier than offsweep's.
for step_number, (batch, noise) in enumerate(steps, start=1):
    updates_actor = step_number % config.policy_freq == 0
    _, actor, critic, metrics = run_step(actor, critic, batch, noise, updates_actor)
    losses["td_loss"].append(float(metrics.values["critic_loss"]))
    if updates_actor:
        losses["actor_loss"].append(float(metrics.values["actor_loss"]))
        losses["bc_loss"].append(float(metrics.values["bc_mse_policy"]))
for name, train_state in {"actor": actor, "critic": critic}.items():
    weights[name] = flatten_params(train_state.params)
    weights[f"{name}_target"] = flatten_params(train_state.target_params)
pickle.dump((losses, weights), sys.stdout.buffer)
