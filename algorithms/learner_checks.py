"""Rejecting a user's learner that trains a different function from the one that is evaluated.

Evaluation, export, `diagnose` and `ope` run the state entries `actor` and `critic` with `act` and
`value`. If those declared forward passes block their gradients, the entries' updates cannot depend
on the batch. An entry that still differs between two batches has an undeclared forward pass.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from offsweep.algorithms.errors import DefinitionError
from offsweep.algorithms.learner import Hyperparameters, Learner, State, Task
from offsweep.algorithms.networks import (
    RELU_MLP,
    Network,
    Params,
    act,
    get_architecture,
    intercept_forward_passes,
    replace_params,
)
from offsweep.algorithms.trainer import Trainer

FORWARD_FUNCTION_NAMES = {"actor": "act", "critic": "value"}
CHECK_ROW_COUNT = 5


def check_learner(learner: Learner, task: Task) -> None:
    """Raise DefinitionError unless `learner` trains the networks that will be evaluated."""
    if "snapshots" in task.settings and "actor" not in learner.state:
        raise DefinitionError(
            "its state has no entry named `actor`; add one, or declare the stage with policy=False"
        )
    has_only_relu_mlps = all(
        get_architecture(entry) == RELU_MLP for entry in learner.state.values()
    )
    with intercept_forward_passes(partial(_block_gradients, has_only_relu_mlps)):
        first_state, second_state = (_run_updates(learner, task.settings, seed) for seed in (0, 1))
    for name, function_name in FORWARD_FUNCTION_NAMES.items():
        # Adam's moments, under `{name}/`, differ even where a step rounds to the same weights.
        entry_names = [key for key in first_state if key.partition("/")[0] == name]
        if not all(_are_equal(first_state[key], second_state[key]) for key in entry_names):
            raise DefinitionError(
                f"an update trains `{name}` through a forward pass that it has not declared, so "
                f"another network would be evaluated; run it only with `{function_name}` or "
                f"`call_module`. For another architecture, set `layer_norm` or `activation`, or "
                f"pass a torch.nn.Module class to `task.new_{name}{'s' * (name == 'critic')}`"
            )
    _check_actor_shape(learner.state, task)


def _block_gradients(allow_plain_list: bool, network: Params) -> Params:
    if not (allow_plain_list or isinstance(network, Network)):
        raise DefinitionError(
            "an update runs a plain list of tensors, which would be evaluated as a ReLU MLP; "
            "build it with `replace_params(network, tensors)`, which keeps the architecture"
        )
    return replace_params(network, (param.detach() for param in network))


def _run_updates(learner: Learner, settings: Hyperparameters, batch_seed: int) -> State:
    """Return the state after every update has run on the first, a middle and the last step."""
    every_step_learner = replace(learner, schedule=[(1, update) for _, update in learner.schedule])
    trainer = Trainer(every_step_learner, settings)
    rng = np.random.default_rng(batch_seed)
    for step_index in 0, settings["steps"] // 2, settings["steps"] - 1:
        trainer.step = step_index
        trainer.run_steps(1, rng)
    return trainer.state


def _are_equal(params: Params, other_params: Params) -> bool:
    """Compare exactly, except where either is not finite: training reports a divergence."""
    pairs = zip(params, other_params, strict=True)
    return all(((x == y) | ~torch.isfinite(x - y)).all() for x, y in pairs)


def _check_actor_shape(state: State, task: Task) -> None:
    if "snapshots" not in task.settings:
        return
    try:
        shape = tuple(act(state["actor"], torch.zeros(CHECK_ROW_COUNT, task.obs_dim)).shape)
        problem = f"returns the shape {shape} for {CHECK_ROW_COUNT} rows"
    except (RuntimeError, TypeError, ValueError) as error:
        shape, problem = (), f"fails ({error})"
    if shape != (CHECK_ROW_COUNT, task.action_dim):
        raise DefinitionError(
            f"`act` on its `actor` {problem}, and must return (rows, {task.action_dim}); create "
            "it with `task.new_actor`, and pass a torch.nn.Module class for a Gaussian head"
        )
