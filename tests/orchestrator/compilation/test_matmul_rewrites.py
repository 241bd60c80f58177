"""The rewrites that select a faster CPU kernel for a matrix multiplication."""

import pytest
import torch

from offsweep.compilation import inductor, matmul_rewrites
from offsweep.core import hardware

CPU_INFO_TEMPLATE = (
    "vendor_id\t: {}\ncpu family\t: {}\nmodel name\t: Some CPU\nflags\t\t: avx2 {}\n"
)

pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN"
)


@pytest.mark.parametrize(
    ("cpu_info", "expected"),
    [
        (CPU_INFO_TEMPLATE.format("AuthenticAMD", 26, "avx512f"), True),
        (CPU_INFO_TEMPLATE.format("AuthenticAMD", 26, ""), False),
        (CPU_INFO_TEMPLATE.format("AuthenticAMD", 25, "avx512f"), False),
        (CPU_INFO_TEMPLATE.format("GenuineIntel", 26, "avx512f"), False),
        ("", False),
    ],
)
def test_zen5_detection_requires_amd_family_26_and_avx512(monkeypatch, cpu_info, expected):
    monkeypatch.setattr(hardware, "_read_cpu_info", lambda: cpu_info)
    assert hardware.is_zen5_or_later.__wrapped__() == expected


def test_compiled_matmul_is_exact_in_any_layout_and_uses_onednn_only_if_large(monkeypatch):
    def step(state, batch, noise, hyper):
        left, right = state["operands"]  # each of shape (2, 192, 192)
        large_matmuls = {
            "plain": left[0] @ right[0],
            "transposed": left[0].mT @ right[1].mT,
            "batched": left @ right.mT,
            "broadcast": left[1] @ right,
            "sliced": left[0, 3:150, 7:] @ right[1, 7:, 1::2],
            "expanded": left[0] @ right[0, :, :1].expand(192, 192),
        }
        return large_matmuls | {
            "narrow": left @ right[..., :5],
            "small": left[0, :40, :40] @ right[0, :40, :40],
            "float64": left[0].double() @ right[0].double(),
        }

    monkeypatch.setattr(hardware, "is_zen5_or_later", lambda: True)
    # Sums of small integers are exact in fp32, in any order.
    generator = torch.Generator().manual_seed(0)
    integers = torch.randint(-9, 10, (2, 2, 192, 192), generator=generator)
    arguments = {"operands": [operand.float() for operand in integers]}, {}, torch.zeros(1), {}
    compiled_step = inductor.compile_step(step)
    torch.testing.assert_close(compiled_step(*arguments), step(*arguments), atol=0, rtol=0)

    with torch.profiler.profile() as profile:
        compiled_step(*arguments)
    # Of the 6 large matmuls, "batched" and "broadcast" make 2 calls each, and the other 4 make 1.
    assert sum(event.name.startswith("mkldnn::") for event in profile.events()) == 8


@pytest.mark.parametrize("vendor", ["GenuineIntel", "AuthenticAMD"])
def test_a_narrow_product_is_transposed_only_where_that_is_faster(vendor, monkeypatch):
    monkeypatch.setattr(hardware, "_read_cpu_info", lambda: CPU_INFO_TEMPLATE.format(vendor, 6, ""))
    monkeypatch.setattr(hardware, "is_zen5_or_later", lambda: False)
    rewrite = matmul_rewrites.DECOMPOSITIONS[torch.ops.aten.mm.default]
    square, narrow = torch.randn(64, 64), torch.randn(64, 3)
    few_columns, few_rows = (square, narrow), (narrow.mT, square.mT)
    rewritten, kept = (
        (few_rows, few_columns) if vendor == "GenuineIntel" else (few_columns, few_rows)
    )
    torch.testing.assert_close(rewrite(*rewritten), torch.mm(*rewritten), atol=1e-4, rtol=1e-5)
    assert rewrite(*kept) is NotImplemented


@pytest.mark.parametrize("seed", range(5))
def test_onednn_result_does_not_depend_on_memory_alignment(seed):
    generator = torch.Generator().manual_seed(seed)
    row_count, inner_size, column_count = torch.randint(32, 300, [3], generator=generator).tolist()
    left = torch.randn(row_count, inner_size, generator=generator)
    right = torch.randn(inner_size, column_count, generator=generator)
    # Copies whose data starts one element past an aligned address.
    misaligned = (
        torch.cat([torch.zeros(1), matrix.ravel()])[1:].view(matrix.shape)
        for matrix in (left, right)
    )
    assert torch.equal(
        matmul_rewrites.matmul_with_onednn(*misaligned),
        matmul_rewrites.matmul_with_onednn(left, right),
    )
    torch.testing.assert_close(
        matmul_rewrites.matmul_with_onednn(left, right), left @ right, atol=1e-4, rtol=1e-5
    )
