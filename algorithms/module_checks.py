"""Creating a `Network` from a user's `torch.nn.Module`, and rejecting an invalid module."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from offsweep.algorithms.errors import DefinitionError
from offsweep.algorithms.module_graph import ModuleGraph
from offsweep.algorithms.module_tracing import (
    BATCH_DEPENDENCE_MESSAGE,
    convert_to_tuple,
    get_module_tensors,
    trace_module,
    transpose_matrix,
)
from offsweep.algorithms.networks import Network

ModuleFactory = Callable[..., nn.Module]
"""A module's class, or any function from the sizes of a dataset's rows to a new module."""

CHECK_BATCH_SIZE, CHECK_SUBSET_SIZE = 7, 3
BOUND_CHECK_SCALE = 3.0  # of the random weights and inputs with which an action's range is checked


def create_module_network(
    create_module: Callable[[], nn.Module],
    rng: np.random.Generator,
    input_dims: Sequence[int],
    action_dim: int | None = None,
) -> Network:
    """Call `create_module` with torch seeded from `rng`, and return its weights and forward pass.

    Args:
        create_module: Returns a new module.
        rng: The source of the seed.
        input_dims: The number of features of each argument of the module's `forward`.
        action_dim: The size of an actor's first output. None for a value network.

    Raises:
        DefinitionError: The forward pass is not a deterministic function of one row and of the
            weights, or its first output has the wrong shape or range.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        module = create_module()
        if not isinstance(module, nn.Module):
            raise DefinitionError(
                f"`module` returned a {type(module).__name__}, not a torch.nn.Module; pass the "
                "module's class, or a function that creates one"
            )
        inputs = [torch.randn(CHECK_BATCH_SIZE, dim) for dim in input_dims]
        try:
            outputs = _check_purity(module, inputs)
            _check_output_shapes(outputs, action_dim)
            network = trace_module(module, input_dims)
            _check_equivalence(module, network, inputs)
            if action_dim:
                _check_action_range(module, network, *inputs)
        except DefinitionError as error:
            raise DefinitionError(f"the module {type(module).__name__} {error}") from None
    return network


def stack_networks(networks: Sequence[Network]) -> Network:
    """Stack `networks` along a new leading axis. Raises DefinitionError if their graphs differ."""
    architecture = networks[0].architecture
    if any(network.architecture != architecture for network in networks):
        assert isinstance(architecture, ModuleGraph)
        raise DefinitionError(
            f"the module {architecture.name} has a different forward pass in each instance; store "
            "every tensor that it samples as a parameter or with `register_buffer`"
        )
    return Network(map(torch.stack, zip(*networks, strict=True)), architecture)


def _check_purity(module: nn.Module, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Check that a forward pass neither changes `module` nor samples, and return its outputs."""
    if not list(module.parameters()):
        raise DefinitionError("has no parameters")
    try:
        initial_tensors = {
            name: tensor.clone() for name, tensor in get_module_tensors(module).items()
        }
        initial_rng_state = torch.get_rng_state()
        first_result, second_result = module(*inputs), module(*inputs)
    except Exception as error:
        shapes = " and ".join(f"(batch, {x.shape[1]})" for x in inputs)
        raise DefinitionError(
            f"fails on inputs of shape {shapes}: {type(error).__name__}: {error}"
        ) from None
    for name, tensor in get_module_tensors(module).items():
        if not torch.equal(tensor, initial_tensors.get(name, torch.empty(0))):
            raise DefinitionError(
                f"keeps running statistics: its forward pass changes {name}; use a layer without "
                "them, such as LayerNorm in place of BatchNorm"
            )
    outputs, repeated_outputs = convert_to_tuple(first_result), convert_to_tuple(second_result)
    has_sampled = not torch.equal(initial_rng_state, torch.get_rng_state())
    if has_sampled or not _are_close(outputs, repeated_outputs, tolerance=0):
        raise DefinitionError(
            "has hidden randomness or state, such as Dropout or `sample()`; return the "
            "distribution's parameters, and sample in the update, from its `noise` argument"
        )
    return outputs


def _check_output_shapes(outputs: Sequence[Tensor], action_dim: int | None) -> None:
    def format_shape(shape: Sequence[int]) -> str:
        sizes = ["batch" if size == CHECK_BATCH_SIZE else str(size) for size in shape[:1]]
        return f"({', '.join([*sizes, *map(str, shape[1:])])})"

    row_shapes = [(action_dim,)] if action_dim else [(), (1,)]
    expected_shapes = [(CHECK_BATCH_SIZE, *row_shape) for row_shape in row_shapes]
    if outputs[0].shape not in expected_shapes:
        raise DefinitionError(
            f"returns the shape {format_shape(outputs[0].shape)}, but its first output must be "
            f"the {'deterministic action' if action_dim else 'value'}, of shape "
            + " or ".join(map(format_shape, expected_shapes))
        )
    for index, output in enumerate(outputs):
        if output.shape[:1] != (CHECK_BATCH_SIZE,):
            raise DefinitionError(
                f"returns the shape {format_shape(output.shape)} as output {index}, which has no "
                "batch axis; expand it to (batch, ...)"
            )


def _check_equivalence(module: nn.Module, network: Network, inputs: Sequence[Tensor]) -> None:
    """Check that the graph gives the outputs and the weight gradients of `module`, on a batch."""
    assert isinstance(network.architecture, ModuleGraph)
    params = [param.clone().requires_grad_() for param in network]
    outputs = network.architecture.compute_outputs(params, *inputs)
    expected_outputs = convert_to_tuple(module(*inputs))
    subset_inputs = [x[:CHECK_SUBSET_SIZE] for x in inputs]
    subset_outputs = network.architecture.compute_outputs(params, *subset_inputs)
    if not (
        _are_close(outputs, expected_outputs)
        and _are_close(subset_outputs, [output[:CHECK_SUBSET_SIZE] for output in outputs])
    ):
        raise DefinitionError(BATCH_DEPENDENCE_MESSAGE)
    cotangents = [torch.randn(output.shape) for output in outputs]
    tensors = list(get_module_tensors(module).values())
    is_trained = [tensor.requires_grad for tensor in tensors]

    def compute_gradients(results: Sequence[Tensor], leaves: Sequence[Tensor]) -> Sequence[Tensor]:
        trained_leaves = [leaf for leaf, flag in zip(leaves, is_trained, strict=True) if flag]
        products = [
            (result * other).sum() for result, other in zip(results, cotangents, strict=True)
        ]
        return torch.autograd.grad(
            torch.stack(products).sum(), trained_leaves, materialize_grads=True
        )

    if any(output.requires_grad for output in expected_outputs) and not _are_close(
        compute_gradients(outputs, params),
        [*map(transpose_matrix, compute_gradients(expected_outputs, tensors))],
    ):
        raise DefinitionError(
            "changes its own gradients, with `torch.no_grad`, a hook or a custom "
            "`autograd.Function`; use `Tensor.detach` instead"
        )


def _check_action_range(module: nn.Module, actor: Network, obs: Tensor) -> None:
    """Check, at large weights and inputs, that the first output cannot leave [−1, 1].

    An unbounded output is a pre-tanh mean, which evaluation would mistake for the action.
    """
    params = [
        param + BOUND_CHECK_SCALE * torch.randn_like(param) if tensor.requires_grad else param
        for param, tensor in zip(actor, get_module_tensors(module).values(), strict=True)
    ]
    actions = actor.architecture.compute_action(params, BOUND_CHECK_SCALE * obs)
    if (actions.abs() > 1).any():
        raise DefinitionError(
            "can return an action outside [−1, 1]; its first output must be the deterministic "
            "action, so end it with tanh or clamp, and return any pre-tanh mean as another output"
        )


def _are_close(
    actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = 1e-3
) -> bool:
    largest_magnitude = max(y.abs().max().item() for y in expected)
    return all(
        torch.allclose(x, y, rtol=tolerance, atol=tolerance * largest_magnitude, equal_nan=True)
        for x, y in zip(actual, expected, strict=True)
    )
