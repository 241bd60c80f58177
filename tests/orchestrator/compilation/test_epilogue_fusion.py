"""The graph pass that fuses epilogues into matmuls, and the GPU kernel that it calls."""

import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from offsweep.compilation import epilogue_fusion, inductor
from tests.algorithms.test_learners import LEARNER_CASES
from tests.algorithms.test_population import create_population, make_trainers, run_steps
from tests.devices import needs_gpu
from tests.support import REPOSITORY_ROOT
from tests.triton_checks import compare_with_reference, compute_reference

TRITON_DIRECTORY = REPOSITORY_ROOT / ".venv-triton"


epilogue_fusion.fused_matmul.register_kernel("cpu", compute_reference)


@pytest.fixture
def fused_graphs(monkeypatch):
    """Make `compile_step` apply the GPU's pass and run the graph as it is. Return the graphs."""
    graphs = []

    def apply_pass(graph_module, example_inputs, options):
        epilogue_fusion.fuse_epilogues(graph_module.graph)
        graph_module.recompile()
        graphs.append(graph_module.graph)
        return graph_module

    monkeypatch.setattr("offsweep.compilation.matmul_rewrites.DECOMPOSITIONS", {})
    monkeypatch.setattr("torch._inductor.compile", apply_pass)
    return graphs


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.03)])
@pytest.mark.parametrize("case", ["td3_bc", "penalised critic"])
def test_fusion_preserves_an_update(case, precision, tolerance, fused_graphs):
    def train_population(*compiler):
        build_learner, overrides = LEARNER_CASES[case]
        trainers = list(make_trainers(build_learner, overrides | {"precision": precision}))
        return run_steps(create_population(trainers, "cpu", *compiler), 6)

    expected = [
        pytest.approx(metrics, rel=tolerance, abs=tolerance / 10) for metrics in train_population()
    ]
    assert train_population(inductor.compile_step) == expected

    critic_nodes = fused_graphs[0].nodes
    matmuls = [node for node in critic_nodes if node.target == epilogue_fusion.FUSED_MATMUL]
    if case == "td3_bc":
        # Three networks run two hidden layers each, and the critics backpropagate through one. The
        # others are the target actor's output layer, and the critics' two weight gradients.
        expected_counts = {"bias_relu": 6, "relu_gradient": 1, "none": 3}
        assert Counter(matmul.args[3] for matmul in matmuls) == expected_counts


def test_a_product_that_is_also_used_elsewhere_keeps_its_own_value(fused_graphs):
    def step(state, batch, noise, hyper):
        product = torch.bmm(noise, noise)
        return {"activation": (product + batch["bias"]).relu(), "product": product}

    arguments = {}, {"bias": torch.randn(4)}, torch.randn(2, 4, 4), {}
    torch.testing.assert_close(inductor.compile_step(step)(*arguments), step(*arguments))


@needs_gpu
def test_the_kernel_matches_the_reference_on_a_gpu():
    compare_with_reference("cuda", [torch.float32, torch.bfloat16])


@pytest.mark.skipif(not TRITON_DIRECTORY.is_dir(), reason="needs `make triton`")
@pytest.mark.parametrize("check", ["interpret", "compile"])
def test_the_kernel_without_a_gpu(check):
    """In another process, since torch behaves differently once Triton is importable."""
    variables = {
        "PYTHONPATH": f"{REPOSITORY_ROOT}:{TRITON_DIRECTORY}",
        "TRITON_INTERPRET": str(int(check == "interpret")),
        "TRITON_CACHE_DIR": "triton-cache",
    }
    command = [sys.executable, "-m", "tests.triton_checks", check]
    subprocess.run(command, env=os.environ | variables, check=True)
