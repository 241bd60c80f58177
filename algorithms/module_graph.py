"""The architecture of a user's `torch.nn.Module`: its forward pass, as a graph of ATen operators.

The graph is JSON, so a stored network can be evaluated without the user's code and without a
pickle. `module_tracing.py` creates it.
"""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offsweep.algorithms.errors import DefinitionError

TUPLE_INDEX_OPERATOR = "getitem"


class _Node(NamedTuple):
    """One operator call. Its arguments are JSON values that `_decode_argument` reads."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class ModuleGraph:
    """Its parameters are the module's parameters and buffers, with each matrix transposed.

    The graph's values are numbered: the parameters, then the inputs, then each node's result. The
    field names are stored.
    """

    name: str
    """The module's class name, for messages."""
    nodes: str
    """A JSON list of [operator name, args, kwargs]."""
    output_indices: Sequence[int]
    first_param_rank: int
    """The number of axes of the first parameter. Any further leading axes stack networks."""
    zeroed_input: int | None = None
    """The index of an input that is replaced by zeros, for an ablation."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "output_indices", tuple(self.output_indices))  # hashable

    def compute_outputs(self, params: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        """Map `inputs` of shape (*batch, features) to outputs of shape (*stack, *batch, ...)."""
        batch_shape = inputs[0].shape[:-1]
        rows = [
            (0 * x if index == self.zeroed_input else x).reshape(-1, x.shape[-1])
            for index, x in enumerate(inputs)
        ]
        function = self._evaluate
        stack_axis_count = self.count_stack_axes(params)
        for _ in range(stack_axis_count):
            function = torch.vmap(function, in_dims=(0, None))
        outputs = function(list(params), rows)
        return tuple(output.unflatten(stack_axis_count, batch_shape) for output in outputs)

    def compute_action(self, params: Sequence[Tensor], obs: Tensor) -> Tensor:
        return self.compute_outputs(params, obs)[0]

    def compute_value(self, params: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        output = self.compute_outputs(params, *inputs)[0]
        # A module's value has the shape (batch,) or (batch, 1).
        return output.flatten(self.count_stack_axes(params) + inputs[0].ndim - 2)

    def count_stack_axes(self, params: Sequence[Tensor]) -> int:
        return params[0].ndim - self.first_param_rank

    def _evaluate(self, params: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        values: list[Any] = [*params, *inputs]
        decode = partial(_decode_argument, values=values, first_input=inputs[0])
        for node in _parse_nodes(self.nodes):
            kwargs = {name: decode(argument) for name, argument in node.kwargs.items()}
            values.append(node.function(*decode(node.args), **kwargs))
        return [values[index] for index in self.output_indices]


def resolve_operator(name: str) -> Callable[..., Any]:
    """Return the operator `name`, such as `addmm.default`.

    Raises DefinitionError unless it is a deterministic ATen operator without side effects. A graph
    may come from a user's file, so it can call nothing else.
    """
    if name == TUPLE_INDEX_OPERATOR:
        return operator.getitem
    packet_name, _, overload_name = name.partition(".")
    function = getattr(getattr(torch.ops.aten, packet_name, None), overload_name, None)
    schema = getattr(function, "_schema", None)
    is_pure = (
        function is not None
        and schema is not None
        and not schema.is_mutable
        and torch.Tag.nondeterministic_seeded not in function.tags
        and any("Tensor" in str(result.type) for result in schema.returns)
        and all(argument.name != "filename" for argument in schema.arguments)
    )
    if not is_pure:
        raise DefinitionError(
            f"the operator {name} is not a deterministic ATen operator without side effects"
        )
    return function  # type: ignore[return-value]


@cache
def _parse_nodes(nodes: str) -> list[_Node]:
    return [_Node(resolve_operator(name), args, kwargs) for name, args, kwargs in json.loads(nodes)]


def _decode_argument(argument: Any, values: Sequence[Any], first_input: Tensor) -> Any:
    """Invert the encoding of `module_tracing.py`. `values` are the graph's values so far."""
    match argument:
        case list():
            return [_decode_argument(item, values, first_input) for item in argument]
        case {"value": index}:
            return values[index]
        case {"batch_size_times": factor}:
            return first_input.shape[0] * factor
        case {"device": _}:
            return first_input.device
        case {"constant": nested_list, "dtype": dtype_name}:
            return first_input.new_tensor(nested_list, dtype=vars(torch)[dtype_name])
        case {"torch": name}:  # a dtype, layout or memory format
            return vars(torch)[name]
    return argument
