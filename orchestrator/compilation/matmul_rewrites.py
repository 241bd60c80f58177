"""Graph rewrites that select the fastest CPU kernel for each matrix multiplication.

The selection depends on the shapes and the CPU model, never on a timing, so results are
reproducible.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from offsweep.core import hardware

# A smaller matrix dimension is narrow: its speed depends on the layout, and oneDNN is not used.
NARROW_SIZE = 32
# With fewer scalar multiplications than this, oneDNN's call overhead outweighs its speed-up.
MIN_ONEDNN_MULTIPLICATIONS = 128**3


def should_use_onednn(left: Tensor, right: Tensor) -> bool:
    """Return whether oneDNN computes `left @ right` faster than torch's BLAS.

    torch's BLAS is Intel's MKL, which reaches only half the AVX-512 throughput of an AMD CPU.
    """
    row_count, inner_size = left.shape[-2:]
    column_count = right.shape[-1]
    is_large = (
        min(row_count, inner_size, column_count) >= NARROW_SIZE
        and row_count * inner_size * column_count >= MIN_ONEDNN_MULTIPLICATIONS
    )
    is_supported = hardware.is_zen5_or_later() and torch.backends.mkldnn.is_available()
    return is_large and is_supported and left.dtype == torch.float32


def matmul_with_onednn(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` as a oneDNN linear layer with no bias or activation."""
    if left.ndim > 2:
        return torch.stack([matmul_with_onednn(*pair) for pair in zip(left, right, strict=True)])
    weight = right.mT if right.mT.is_contiguous() else right.contiguous().mT
    linear = torch.ops.mkldnn._linear_pointwise
    # The arguments after `weight` are the bias, and the activation's name, scalars and algorithm.
    output: Tensor = linear(left.contiguous(), weight, None, "none", [], "")
    return output


def _is_transposed_product_faster(left: Tensor, right: Tensor) -> bool:
    """Return whether MKL computes AB faster as (BᵀAᵀ)ᵀ. It has other kernels for Intel's CPUs."""
    row_count, column_count = left.shape[-2], right.shape[-1]
    if hardware.is_intel():  # up to ten times faster
        are_transposed = left.stride(-1) != 1 and right.stride(-1) != 1
        return are_transposed and row_count < NARROW_SIZE < column_count
    return column_count < NARROW_SIZE < row_count  # up to five times faster


def _rewrite_matmul(left: Tensor, right: Tensor) -> Any:
    """Compute `left @ right` by a faster kernel, or return NotImplemented to keep the default."""
    if should_use_onednn(left, right):
        return matmul_with_onednn(left, right)
    if _is_transposed_product_faster(left, right):
        matmul = torch.mm if left.ndim == 2 else torch.bmm
        return matmul(right.mT, left.mT).mT.contiguous()
    return NotImplemented


DECOMPOSITIONS: Mapping[Any, Callable[..., Any]] = dict.fromkeys(
    [torch.ops.aten.mm.default, torch.ops.aten.bmm.default], _rewrite_matmul
)
"""For `make_fx`: operator → the function that replaces it during tracing."""


def mark_onednn_fallbacks(graph: Graph) -> None:
    """Make oneDNN operators run eagerly, since Inductor's lowering assumes constant weights."""
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) == "mkldnn":
            node.meta["custom"] = {"fallback_to_eager": True}
