"""Checks of the GPU matmul kernel. As a script, it runs one that needs Triton but no GPU."""

import sys
from itertools import product
from unittest import mock

import torch

EPILOGUES = "none", "bias_relu", "relu_gradient"
SHAPES = (1, 50, 23, 6), (3, 1, 300, 70), (16, 130, 40, 140)  # (batch, rows, inner, columns)
MAX_SHARED_BYTES = 99 * 1024  # per block, at compute capabilities 8.6 and 8.9


def compute_reference(left, right, dtype, epilogue, epilogue_input):
    """`fused_matmul`, as its docstring defines it."""
    result = left.to(dtype).double() @ right.to(dtype).double()
    if epilogue == "bias_relu":
        result = (result + epilogue_input).relu()
    if epilogue == "relu_gradient":
        result = torch.where(epilogue_input > 0, result, 0)
    return result.to(dtype)


def run_kernel(shape, epilogue, dtype, device):
    """Return the kernel's result and the reference, for random operands with one NaN."""
    from offsweep.compilation.triton_matmul import launch_matmul

    batch_size, row_count, inner_size, column_count = shape
    generator = torch.Generator().manual_seed(0)
    left = torch.randn(batch_size, inner_size, row_count, generator=generator).mT
    right = torch.randn(batch_size, 2, inner_size, column_count, generator=generator)[:, 1]
    right[0, 0, 0] = torch.nan
    operand_rows = 1 if epilogue == "bias_relu" else row_count
    operand = torch.randn(batch_size, operand_rows, column_count, generator=generator)
    output = torch.full((batch_size, row_count, column_count), 7.0, dtype=dtype, device=device)
    launch_matmul(left.to(device), right.to(device), epilogue, operand.to(device), output)
    return output.cpu(), compute_reference(left, right, dtype, epilogue, operand)


def compare_with_reference(device, dtypes):
    for shape, epilogue, dtype in product(SHAPES, EPILOGUES, dtypes):
        tolerance = 1e-4 if dtype == torch.float32 else 1e-2
        actual, expected = run_kernel(shape, epilogue, dtype, device)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check_compilation():
    """Check that each kernel compiles to tensor-core instructions, and fits in shared memory."""
    import triton
    from triton.backends.compiler import GPUTarget

    from offsweep.compilation import triton_matmul

    function, kernels = triton_matmul._multiply_tile, []

    def compile_kernel(*arguments, **options):
        kernels.append(function.warmup(*arguments, grid=(1,), **options))

    triton_matmul._multiply_tile = mock.MagicMock(**{"__getitem__.return_value": compile_kernel})
    torch.set_float32_matmul_precision("high")
    for capability in 86, 90:
        driver = mock.Mock()
        driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
        driver.get_current_device.return_value = capability  # each device has its own cache
        triton.runtime.driver.set_active(driver)
        for batch_size, dtype in product([1, 16], [torch.float32, torch.bfloat16]):
            run_kernel((batch_size, 256, 256, 256), "bias_relu", dtype, "cpu")
    assert len(kernels) == 8
    for kernel in kernels:
        assert "mma" in kernel.asm["ptx"] and kernel.metadata.shared <= MAX_SHARED_BYTES


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        check_compilation()
    else:
        # The interpreter cannot multiply bf16, so fp16 stands in for rounded operands.
        compare_with_reference("cpu", [torch.float32, torch.float16])
