"""Muon (Jordan et al., 2024): momentum, with each layer's step replaced by an orthogonal matrix.

Every direction of a layer's input then trains at the same rate. A dynamics model needs this: under
a deterministic behaviour policy, the action's effect lies in directions of very low variance.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from offsweep.algorithms.learner import Metrics, State
from offsweep.algorithms.networks import Params, replace_params
from offsweep.algorithms.optim import polyak_average

MOMENTUM = 0.9
WEIGHT_DECAY = 0.01
STEP_RMS = 0.2  # per unit of learning rate, as is typical of Adam
NEWTON_SCHULZ_ITERATIONS = 5
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315  # of σ, σ³ and σ⁵


def init_muon_state(name: str, network: Params) -> State:
    """Return the state entries of an MLP without LayerNorm, for `apply_muon_step`."""
    return {name: network, f"{name}/mean": [torch.zeros_like(param) for param in network]}


def apply_muon_step(
    state: State, name: str, loss: Callable[[Params], tuple[Tensor, Metrics]], lr: Tensor
) -> tuple[State, Metrics]:
    """Take one step on `loss`. The arguments and the result are as in `optim.descend`."""
    network = state[name]
    gradients, metrics = torch.func.grad(loss, has_aux=True)(network)
    momenta = polyak_average(state[f"{name}/mean"], gradients, 1 - MOMENTUM)
    nesterov_momenta = polyak_average(momenta, gradients, 1 - MOMENTUM)
    steps = []
    for weight, bias in zip(nesterov_momenta[::2], nesterov_momenta[1::2], strict=True):
        layer = torch.cat([weight, bias.unsqueeze(-2)], dim=-2)  # the bias is the last row
        step = orthogonalize_matrix(layer) * STEP_RMS * max(layer.shape[-2:]) ** 0.5
        steps += [step[..., :-1, :], step[..., -1, :]]
    params = (
        param - lr * (step + WEIGHT_DECAY * param)
        for param, step in zip(network, steps, strict=True)
    )
    return {name: replace_params(network, params), f"{name}/mean": momenta}, metrics


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix`, (..., rows, columns), to about 1."""
    matrix = matrix / (matrix.square().sum((-2, -1), keepdim=True).sqrt() + 1e-12)
    if min(matrix.shape[-2:]) == 1:
        return matrix
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    # Use the smaller Gram matrix. Transposing `matrix` would make each sum read two layouts.
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrix.mT @ matrix if is_tall else matrix @ matrix.mT
        polynomial = cubic * gram + quintic * (gram @ gram)
        matrix = linear * matrix + (matrix @ polynomial if is_tall else polynomial @ matrix)
    return matrix
