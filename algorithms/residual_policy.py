"""A policy that is the frozen BC policy plus a small correction: tanh(BC(s) + correction(s)).

Both terms are MLPs of one depth and activation, so their sum is again such an MLP, whose hidden
layers are theirs side by side. It is evaluated and exported like any other policy.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from offsweep.algorithms.learner import Task
from offsweep.algorithms.mlp import MLP
from offsweep.algorithms.networks import Params, get_architecture, init_mlp, replace_params

CORRECTION_WIDTH = 64


def init_correction(task: Task, bc_actor: Params) -> Params:
    """Return an MLP with the depth and activation of `bc_actor`, whose output is zero."""
    architecture = get_architecture(bc_actor)
    assert isinstance(architecture, MLP) and not architecture.layer_norm
    widths = [min(width, CORRECTION_WIDTH) for width in task.settings["hidden"]]
    layer_sizes = [task.obs_dim, *widths, task.action_dim]
    correction = init_mlp(task.rng, layer_sizes, architecture=architecture)
    return scale_output(correction, torch.zeros(task.action_dim))


def scale_output(network: Params, scale: Tensor) -> Params:
    """Return the MLP whose output is that of `network` times `scale`, (output_dim,)."""
    *hidden_params, weight, bias = network
    return replace_params(network, [*hidden_params, weight * scale, bias * scale])


def add_networks(first: Params, second: Params) -> Params:
    """Return the MLP whose output is the sum of two MLPs' outputs."""
    weights = list(zip(first[::2], second[::2], strict=True))
    biases = list(zip(first[1::2], second[1::2], strict=True))
    params = [torch.cat(weights[0], dim=1), torch.cat(biases[0])]
    for (upper, lower), bias_pair in zip(weights[1:-1], biases[1:-1], strict=True):
        blocks = pad(upper, (0, lower.shape[1])), pad(lower, (upper.shape[1], 0))
        params += [torch.cat(blocks), torch.cat(bias_pair)]  # block-diagonal
    return replace_params(first, [*params, torch.cat(weights[-1]), torch.add(*biases[-1])])
