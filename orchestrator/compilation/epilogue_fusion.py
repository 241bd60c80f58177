"""A graph pass for GPUs that fuses a bias and ReLU, or ReLU's gradient, into a matmul.

An update of small networks is limited by memory traffic, most of it for activations. With the
fusion, a hidden layer's output is written once, in the matmul's precision.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

aten = torch.ops.aten
RESHAPES = aten.view.default, aten._unsafe_view.default
CAST = aten._to_copy.default


@torch.library.custom_op("offsweep::fused_matmul", mutates_args=(), device_types="cuda")
def fused_matmul(
    left: Tensor, right: Tensor, dtype: torch.dtype, epilogue: str, epilogue_input: Tensor | None
) -> Tensor:
    """Compute P = `left @ right` for a batch of matrices, with operands rounded to `dtype`.

    Args:
        left: Shape (batch, rows, inner).
        right: Shape (batch, inner, columns).
        dtype: The type of the result.
        epilogue: `none` returns P, `bias_relu` returns relu(P + `epilogue_input`), and
            `relu_gradient` returns P where `epilogue_input` is positive, and 0 elsewhere.
        epilogue_input: Broadcasts to (batch, rows, columns).
    """
    from offsweep.compilation.triton_matmul import launch_matmul  # needs torch's CUDA build

    output: Tensor = _allocate_output(left, right, dtype)
    launch_matmul(left, right, epilogue, epilogue_input, output)
    return output


@fused_matmul.register_fake
def _allocate_output(left: Tensor, right: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return left.new_empty((*left.shape[:-1], right.shape[-1]), dtype=dtype)


FUSED_MATMUL = torch.ops.offsweep.fused_matmul.default


def fuse_epilogues(graph: Graph) -> None:
    """Replace each supported matmul, and its epilogue if it has one, with `fused_matmul`."""
    graph.eliminate_dead_code()
    fused_matmuls: set[Node] = set()
    for node in list(graph.nodes):
        if match := _match_epilogue(node):
            fused_matmuls.add(match[0])
            _replace_node(node, *match)
    for matmul in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if matmul not in fused_matmuls and _is_supported(matmul):
            _replace_node(matmul, matmul, "none", None)
    graph.eliminate_dead_code()


def _match_epilogue(node: Any) -> tuple[Node, str, Node] | None:
    """Return (matmul, epilogue, epilogue input) if `node` is the result of an epilogue."""
    if node.target == aten.relu.default and node.args[0].target == aten.add.Tensor:
        addition = node.args[0]
        if addition.kwargs or len(addition.users) > 1:  # `kwargs` would hold a multiplier
            return None
        product, epilogue_input = addition.args
        epilogue = "bias_relu"
    elif node.target == aten.threshold_backward.default and node.args[2] == 0:
        product, epilogue_input, _ = node.args
        epilogue = "relu_gradient"
    else:
        return None
    result = node.meta["val"]
    if not (isinstance(epilogue_input, Node) and result.is_contiguous()):
        return None
    while product.target in (*RESHAPES, CAST) and len(product.users) == 1:
        product = product.args[0]
    if product.target != aten.bmm.default or len(product.users) > 1 or not _is_supported(product):
        return None
    matrices = product.meta["val"]
    has_same_layout = matrices.shape[1:] == result.shape[-2:] and matrices.numel() == result.numel()
    return (product, epilogue, epilogue_input) if has_same_layout else None


def _is_supported(matmul: Node) -> bool:
    product = matmul.meta["val"]
    return product.dtype in (torch.float32, torch.bfloat16) and product.numel() > 0


def _replace_node(node: Node, matmul: Any, epilogue: str, epilogue_input: Node | None) -> None:
    graph, result = node.graph, node.meta["val"]
    with graph.inserting_before(node):
        left, right = map(_remove_casts, matmul.args)
        if epilogue_input:
            matrix_shape = (1, 1, *epilogue_input.meta["val"].shape)[-2:]
            batch_shape = result.shape[:-2]
            expanded = graph.call_function(
                aten.expand.default, (_remove_casts(epilogue_input), [*batch_shape, *matrix_shape])
            )
            epilogue_input = graph.call_function(
                aten.reshape.default, (expanded, [math.prod(batch_shape), *matrix_shape])
            )
        arguments = left, right, matmul.meta["val"].dtype, epilogue, epilogue_input
        output = graph.call_function(FUSED_MATMUL, arguments)
        output = graph.call_function(aten.view.default, (output, [*result.shape]))
        if result.dtype != matmul.meta["val"].dtype:
            output = graph.call_function(CAST, (output,), {"dtype": result.dtype})
    node.replace_all_uses_with(output, propagate_meta=True)


def _remove_casts(node: Any) -> Any:
    """Return `node` as an uncast view, if it derives from a tensor that is in memory anyway.

    Inductor would write each cast's result to memory. Other tensors keep their casts, which
    Inductor fuses into the kernels that compute them.
    """
    views, source = [], node
    while source.target in (*RESHAPES, CAST) or getattr(source.target, "is_view", False):
        if source.target != CAST:
            views.append(source)
        source = source.args[0]
    is_input = source.op == "placeholder" and source.meta["val"].dtype == torch.float32
    if not (is_input or source.target == FUSED_MATMUL):
        return node
    for view in reversed(views):
        # A cast made its result contiguous, so a view of that result may now need a copy.
        target = aten.reshape.default if view.target in RESHAPES else view.target
        source = node.graph.call_function(target, (source, *view.args[1:]), view.kwargs)
    return source
