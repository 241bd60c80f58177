"""Tracing the forward pass of a `torch.nn.Module` to a `ModuleGraph`."""

import json
import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from offsweep.algorithms.errors import DefinitionError
from offsweep.algorithms.module_graph import TUPLE_INDEX_OPERATOR, ModuleGraph, resolve_operator
from offsweep.algorithms.networks import Network

TRACE_BATCH_SIZES = 11, 13
"""The sizes that differ between two traces are the multiples of the batch size. Symbolic tracing
would instead make a constant of `len(obs)`."""
# A view can fail on a tensor that `vmap` has batched, whereas `reshape` copies it if it must.
OPERATOR_REPLACEMENTS = dict.fromkeys(["view.default", "_unsafe_view.default"], "reshape.default")
BATCH_DEPENDENCE_MESSAGE = (
    "gives a row an output that depends on the other rows of the batch; remove batch statistics, "
    "such as BatchNorm or a mean over axis 0"
)


def get_module_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `module` by name, in the order of its `Network`."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def transpose_matrix(tensor: Tensor) -> Tensor:
    """Convert a tensor between a module's layout and its `Network`'s, by transposing a matrix.

    Weight gradients have the layout (in, out), so Adam is slower on `nn.Linear`'s (out, in).
    """
    return tensor.mT if tensor.ndim == 2 else tensor


def convert_to_tuple(outputs: Any) -> tuple[Tensor, ...]:
    """Return a module's `outputs` as a tuple. Raises DefinitionError unless they are tensors."""
    items = tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)
    if not items or not all(map(torch.is_tensor, items)):
        type_names = ", ".join(type(item).__name__ for item in items)
        raise DefinitionError(
            f"returns ({type_names}); return a tensor or a tuple of tensors, such as a "
            "distribution's mean and standard deviation"
        )
    return items


def trace_module(module: nn.Module, input_dims: Sequence[int]) -> Network:
    """Return the weights and the graph of `module`, whose inputs have `input_dims` features.

    Raises DefinitionError, with a message that continues "the module NAME", if that is impossible.
    """
    tensors = get_module_tensors(module)

    def call_with_params(*arguments: Tensor) -> list[Tensor]:
        params = map(transpose_matrix, arguments[: len(tensors)])
        # A buffer or a frozen parameter gets a zero gradient, so Adam leaves it unchanged.
        substitutes = {
            name: param if tensor.requires_grad else param.detach().to(tensor.dtype)
            for (name, tensor), param in zip(tensors.items(), params, strict=True)
        }
        result = torch.func.functional_call(module, substitutes, arguments[len(tensors) :])
        # The reshape restores a batch axis of size 1 that the module has squeezed.
        return [output.reshape(output.shape) for output in convert_to_tuple(result)]

    params = [
        transpose_matrix(tensor.detach().float()).clone(memory_format=torch.contiguous_format)
        for tensor in tensors.values()
    ]
    decompositions = {torch.ops.aten.addmm.default: _decompose_addmm}
    trace = make_fx(torch.func.functionalize(call_with_params), decompositions)
    try:
        graph_modules = [
            trace(*params, *(torch.randn(batch_size, dim) for dim in input_dims))
            for batch_size in TRACE_BATCH_SIZES
        ]
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise DefinitionError(
            "cannot be traced; it must not branch on a tensor's value "
            f"({type(error).__name__}: {first_line})"
        ) from None
    nodes, output_indices = _merge_traces(*map(_encode_graph, graph_modules))
    graph = ModuleGraph(type(module).__name__, json.dumps(nodes), output_indices, params[0].ndim)
    return Network(params, graph)


def _decompose_addmm(bias: Tensor, x: Tensor, weight: Tensor, **scalars: float) -> Any:
    """Write `nn.Linear` as the built-in MLP does, so that it compiles to the same kernels."""
    if scalars:
        return NotImplemented
    return bias + ((x * weight.mT).sum(-1, keepdim=True) if weight.shape[-1] == 1 else x @ weight)


def _encode_graph(graph_module: fx.GraphModule) -> list[Any]:
    """Return [nodes, output indices], as JSON values."""
    graph = graph_module.graph
    graph.eliminate_dead_code()
    value_nodes = [node for node in graph.nodes if node.op in ("placeholder", "call_function")]
    indices = {node: index for index, node in enumerate(value_nodes)}
    encode = partial(_encode_argument, indices=indices, graph_module=graph_module)
    encoded_nodes = []
    for node in value_nodes:
        if node.op == "call_function":
            is_index = node.target is operator.getitem
            name = TUPLE_INDEX_OPERATOR if is_index else str(node.target).removeprefix("aten.")
            try:
                resolve_operator(name)
            except DefinitionError as error:
                raise DefinitionError(f"cannot be stored: {error}") from None
            kwargs = {key: encode(argument) for key, argument in node.kwargs.items()}
            encoded_nodes.append([OPERATOR_REPLACEMENTS.get(name, name), encode(node.args), kwargs])
    [output_nodes] = graph.output_node().args
    assert isinstance(output_nodes, Sequence)
    return [encoded_nodes, [encode(node)["value"] for node in output_nodes]]


def _encode_argument(
    argument: Any, indices: Mapping[fx.Node, int], graph_module: fx.GraphModule
) -> Any:
    match argument:
        case list() | tuple():
            return [_encode_argument(item, indices, graph_module) for item in argument]
        case fx.Node(op="get_attr"):  # a tensor that is neither a parameter nor a buffer
            tensor = getattr(graph_module, str(argument.target))
            return {"constant": tensor.tolist(), "dtype": str(tensor.dtype).removeprefix("torch.")}
        case fx.Node():
            return {"value": indices[argument]}
        case torch.device():
            return {"device": None}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(argument).removeprefix("torch.")}
    return argument


def _merge_traces(first: Any, second: Any) -> Any:
    """Merge the JSON values of the traces at TRACE_BATCH_SIZES into one for any batch size."""
    if json.dumps(first) == json.dumps(second):
        return first
    first_size, second_size = TRACE_BATCH_SIZES
    match first, second:
        case list(), list() if len(first) == len(second):
            return list(map(_merge_traces, first, second))
        case int(), int() if first * second_size == second * first_size:
            return {"batch_size_times": first // first_size}
    raise DefinitionError(BATCH_DEPENDENCE_MESSAGE)
