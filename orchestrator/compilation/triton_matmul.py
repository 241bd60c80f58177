"""A batched matrix multiplication for NVIDIA GPUs, with a fused epilogue.

Tiles are masked, so a narrow layer uses tensor cores without padded copies. Operands are rounded
in registers, so fp32 weights need no bf16 copies. Triton is installed with torch's CUDA build.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tiling(NamedTuple):
    rows: int
    columns: int
    inner: int
    warp_count: int
    stage_count: int


# The fastest of those timed on an H100. They are never autotuned, since results must not depend on
# a timing. With under 64 rows, Triton uses the instructions that load any tf32 layout efficiently.
BF16_TILING = Tiling(128, 128, 32, warp_count=8, stage_count=3)
TF32_TILING = Tiling(32, 128, 32, warp_count=4, stage_count=3)
SMALL_OUTPUT_TILING = Tiling(32, 32, 128, warp_count=4, stage_count=2)
MIN_LARGE_TILE_COUNT = 64  # fewer tiles of BF16_TILING would leave most multiprocessors idle
MIN_TILE_SIZE = 16  # the smallest operand of `tl.dot`


def launch_matmul(
    left: Tensor, right: Tensor, epilogue: str, epilogue_input: Tensor | None, output: Tensor
) -> None:
    """Write the result of `epilogue_fusion.fused_matmul` to `output`, which is contiguous."""
    inner_size = left.shape[-1]
    tiling = _select_tiling(output, inner_size)
    operand = output if epilogue_input is None else epilogue_input.expand_as(output)
    _multiply_tile[(_count_tiles(output, tiling),)](
        *(left, *left.stride()),
        *(right, *right.stride()),
        *(operand, *operand.stride()),
        *(output, *output.shape[1:], inner_size),
        *(tiling.rows, tiling.columns, tiling.inner),
        epilogue,
        "ieee" if torch.get_float32_matmul_precision() == "highest" else "tf32",
        num_warps=tiling.warp_count,
        num_stages=tiling.stage_count,
    )


def _select_tiling(output: Tensor, inner_size: int) -> Tiling:
    def fit_tile_size(tile_size: int, size: int) -> int:
        return int(max(MIN_TILE_SIZE, min(tile_size, triton.next_power_of_2(size))))

    if _count_tiles(output, BF16_TILING) < MIN_LARGE_TILE_COUNT:
        tiling = SMALL_OUTPUT_TILING
    else:
        tiling = TF32_TILING if output.dtype == torch.float32 else BF16_TILING
    return tiling._replace(
        rows=fit_tile_size(tiling.rows, output.shape[1]),
        columns=fit_tile_size(tiling.columns, output.shape[2]),
        inner=fit_tile_size(tiling.inner, inner_size),
    )


def _count_tiles(output: Tensor, tiling: Tiling) -> int:
    batch_size, row_count, column_count = output.shape
    tiles_per_row = math.ceil(column_count / tiling.columns)
    return batch_size * math.ceil(row_count / tiling.rows) * tiles_per_row


@triton.jit
def _multiply_tile(
    left: tl.tensor,
    left_batch_stride: tl.constexpr,
    left_row_stride: tl.constexpr,
    left_column_stride: tl.constexpr,
    right: tl.tensor,
    right_batch_stride: tl.constexpr,
    right_row_stride: tl.constexpr,
    right_column_stride: tl.constexpr,
    operand: tl.tensor,
    operand_batch_stride: tl.constexpr,
    operand_row_stride: tl.constexpr,
    operand_column_stride: tl.constexpr,
    output: tl.tensor,
    row_count: tl.constexpr,
    column_count: tl.constexpr,
    inner_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_inner: tl.constexpr,
    epilogue: tl.constexpr,
    fp32_precision: tl.constexpr,
) -> None:
    # Consecutive programs compute tiles of one matrix, so they share operands in the L2 cache.
    tiles_per_row = tl.cdiv(column_count, tile_columns)
    tiles_per_matrix = tl.cdiv(row_count, tile_rows) * tiles_per_row
    batch_index = (tl.program_id(0) // tiles_per_matrix).to(tl.int64)
    tile_index = tl.program_id(0) % tiles_per_matrix
    rows = (tile_index // tiles_per_row * tile_rows + tl.arange(0, tile_rows))[:, None]
    columns = (tile_index % tiles_per_row * tile_columns + tl.arange(0, tile_columns))[None, :]
    left += batch_index * left_batch_stride + rows * left_row_stride
    right += batch_index * right_batch_stride + columns * right_column_stride

    dtype = output.dtype.element_ty
    product = tl.zeros((tile_rows, tile_columns), tl.float32)
    for start in range(0, inner_size, tile_inner):
        inner = start + tl.arange(0, tile_inner)
        left_mask = (rows < row_count) & (inner[None, :] < inner_size)
        right_mask = (inner[:, None] < inner_size) & (columns < column_count)
        left_tile = tl.load(left + inner[None, :] * left_column_stride, left_mask, other=0)
        right_tile = tl.load(right + inner[:, None] * right_row_stride, right_mask, other=0)
        product = tl.dot(left_tile.to(dtype), right_tile.to(dtype), product, fp32_precision)

    mask = (rows < row_count) & (columns < column_count)
    operand += batch_index * operand_batch_stride
    operand += rows * operand_row_stride + columns * operand_column_stride
    if epilogue == "bias_relu":
        product += tl.load(operand, mask)
        product = tl.where(product <= 0, 0, product)  # unlike `tl.maximum`, this keeps NaN
    if epilogue == "relu_gradient":
        product = tl.where(tl.load(operand, mask) <= 0, 0, product)
    output += batch_index * row_count * column_count + rows * column_count + columns
    tl.store(output, product.to(dtype), mask)
