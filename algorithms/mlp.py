"""The built-in architecture: a multilayer perceptron (MLP), as a pure function of its weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from offsweep.algorithms.field_types import Activation

ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "mish": functional.mish,
    "tanh": torch.tanh,
}
LAYER_NORM_EPSILON = 1e-6
# The initial values in the code of CQL, EDAC and ReBRAC.
HIDDEN_BIAS, ACTOR_OUTPUT_BOUND, CRITIC_OUTPUT_BOUND = 0.1, 1e-3, 3e-3


@dataclass(frozen=True)
class MLP:
    """Its parameters are each layer's weight (..., in, out) and bias (..., out), in order.

    With `layer_norm`, a hidden layer's activation is normalised, and its bias is followed by the
    normalisation's scale and shift. Leading axes stack networks. The field names are stored.
    """

    activation: Activation = "relu"
    layer_norm: bool = False

    def init_params(
        self,
        rng: np.random.Generator,
        layer_sizes: Sequence[int],
        stack_shape: Sequence[int] = (),
        output_bound: float | None = None,
    ) -> list[Tensor]:
        """Sample every weight and bias from U(±1/√fan_in), as `torch.nn.Linear` does.

        With `output_bound`, sample the output layer from U(±`output_bound`) instead, and set the
        hidden biases to `HIDDEN_BIAS`.
        """
        arrays = []
        for layer_number, (fan_in, fan_out) in enumerate(pairwise(layer_sizes), start=1):
            weight = rng.uniform(-1, 1, (*stack_shape, fan_in, fan_out))
            bias = rng.uniform(-1, 1, (*stack_shape, fan_out))
            is_hidden = layer_number < len(layer_sizes) - 1
            if output_bound is None:
                arrays += [weight / np.sqrt(fan_in), bias / np.sqrt(fan_in)]
            elif is_hidden:
                arrays += [weight / np.sqrt(fan_in), np.full_like(bias, HIDDEN_BIAS)]
            else:
                arrays += [weight * output_bound, bias * output_bound]
            if is_hidden and self.layer_norm:
                arrays += [np.ones_like(bias), np.zeros_like(bias)]
        return [torch.tensor(array, dtype=torch.float32) for array in arrays]

    def compute_output(self, params: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        """Map the concatenated `inputs`, (batch, in), to the last layer's (..., batch, out)."""
        x = torch.cat(inputs, dim=-1) if len(inputs) > 1 else inputs[0]
        params_per_layer = 4 if self.layer_norm else 2
        for start in range(0, len(params) - 2, params_per_layer):
            weight, bias, *norm_params = params[start : start + params_per_layer]
            x = ACTIVATIONS[self.activation](_apply_linear(x, weight, bias))
            if self.layer_norm:
                x = _apply_layer_norm(x, *norm_params)
        return _apply_linear(x, *params[-2:])

    def compute_action(self, params: Sequence[Tensor], obs: Tensor) -> Tensor:
        return self.compute_output(params, obs).tanh()

    def compute_value(self, params: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        return self.compute_output(params, *inputs).squeeze(-1)

    def count_stack_axes(self, params: Sequence[Tensor]) -> int:
        return params[0].ndim - 2


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # A one-output layer is written as a sum, which Inductor fuses and autocast keeps in fp32.
    x = (x * weight.mT).sum(-1, keepdim=True) if weight.shape[-1] == 1 else x @ weight
    return x + bias.unsqueeze(-2)


def _apply_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    normalised = functional.layer_norm(x, x.shape[-1:], eps=LAYER_NORM_EPSILON)
    return normalised * scale.unsqueeze(-2) + shift.unsqueeze(-2)


def compute_relu_value_and_gradient(params: Sequence[Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a plain ReLU MLP's output Q (..., batch) and its input gradient (..., batch, in).

    Both are differentiable in the weights. For a fixed ReLU activation pattern the network is
    affine: Q(x) = ∇Q · x + offset. One chain of matrix multiplications therefore gives Q and ∇Q,
    and training on both costs no more than training on Q alone. Double backpropagation would give
    the same weight gradients with twice as many multiplications.
    """
    x = x.mT  # a column per sample, so that no gradient is transposed
    biases = [bias.unsqueeze(-1) for bias in params[1::2]]
    *layers, (output_weight, offset) = zip(params[::2], biases, strict=True)
    hidden, relu_masks = x, []
    for weight, bias in layers:
        hidden = (weight.detach().mT @ hidden + bias.detach()).relu()
        relu_masks.append(hidden > 0)
    q = ((hidden * output_weight).sum(-2, keepdim=True) + offset).detach()

    gradient = torch.ones_like(q)
    if layers:
        # Fold the output weights into the last hidden layer, so that the backward pass below starts
        # from ones, which need no weight gradient.
        weight, bias = layers[-1]
        layers[-1] = weight * output_weight.mT, bias * output_weight
    else:
        gradient = gradient * output_weight
    for (weight, bias), relu_mask in zip(layers[::-1], relu_masks[::-1], strict=True):
        masked_gradient = gradient * relu_mask
        gradient = weight @ masked_gradient
        offset = offset + (masked_gradient * bias).sum(-2, keepdim=True)
    affine_q = (gradient * x).sum(-2, keepdim=True) + offset
    # The result equals `q`, which has less rounding error, but backpropagates through `affine_q`.
    return (q + (affine_q - affine_q.detach())).squeeze(-2), gradient.mT
