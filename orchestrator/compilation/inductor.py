"""Compiling a training step with Inductor, the compiler behind `torch.compile`.

A step is a pure function with static shapes. It is therefore traced once, and then called without
the guards of `torch.compile`, which take 10% of an update's time with small networks.
"""

import hashlib
from pathlib import Path

import torch
import torch._inductor
from filelock import FileLock
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.fx.experimental.proxy_tensor import make_fx

from offsweep.algorithms.learner import Batch, Hyperparameters, Metrics, State
from offsweep.algorithms.networks import replace_params
from offsweep.algorithms.trainer import InPlaceUpdate
from offsweep.compilation import epilogue_fusion, matmul_rewrites

TENSOR_CORE_PRECISIONS = "tf32", "bf16"
COMMON_OPTIONS = {"compile_threads": 1, "size_asserts": False}
# The pattern matcher would fuse a bias addition into its matmul, at the cost of a copy.
CPU_OPTIONS = COMMON_OPTIONS | {"cpp_wrapper": True, "pattern_matcher": False}
# Without `deterministic`, autotuning selects kernels by timing, and results are not reproducible.
GPU_OPTIONS = COMMON_OPTIONS | {"deterministic": True}


def compile_step(step: InPlaceUpdate) -> InPlaceUpdate:
    """Wrap `step` so that its first call compiles it.

    Later calls must pass the same tensor shapes and the same non-tensor hyperparameters.
    """
    compiled_step: InPlaceUpdate | None = None

    def run_step(state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters) -> Metrics:
        nonlocal compiled_step
        if compiled_step is None:
            compiled_step = _trace_and_compile(step, state, batch, noise, hyper)
        return compiled_step(state, batch, noise, hyper)

    return run_step


def _trace_and_compile(
    step: InPlaceUpdate, state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> InPlaceUpdate:
    state_template = dict(state)
    column_names = list(batch)
    tensor_hyper_names = [name for name, value in hyper.items() if torch.is_tensor(value)]
    metric_names: list[str] = []  # `run_flat_step` fills it with the metrics' keys when traced

    def flatten_inputs(
        state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
    ) -> list[Tensor]:
        params = [param for name in state_template for param in state[name]]
        columns = map(batch.__getitem__, column_names)
        hyper_tensors = map(hyper.__getitem__, tensor_hyper_names)
        return [*params, *columns, *hyper_tensors, noise]

    def run_flat_step(*inputs: Tensor) -> list[Tensor]:
        """Call `step` on tensors in the order of `flatten_inputs`."""
        remaining = iter(inputs)
        traced_state = {
            name: replace_params(params, [next(remaining) for _ in params])
            for name, params in state_template.items()
        }
        traced_batch = {name: next(remaining) for name in column_names}
        traced_hyper = {name: next(remaining) for name in tensor_hyper_names}
        traced_noise = next(remaining)
        metrics = step(traced_state, traced_batch, traced_noise, {**hyper, **traced_hyper})
        metric_names[:] = metrics
        return list(metrics.values())

    example_inputs = flatten_inputs(state, batch, noise, hyper)
    decompositions = {} if noise.is_cuda else matmul_rewrites.DECOMPOSITIONS
    trace = make_fx(run_flat_step, decompositions, tracing_mode="fake", _allow_non_fake_inputs=True)
    graph_module = trace(*example_inputs)
    if noise.is_cuda and hyper.get("precision") in TENSOR_CORE_PRECISIONS:
        epilogue_fusion.fuse_epilogues(graph_module.graph)

    # Every input adds overhead to every call, so unused inputs are removed from the graph.
    placeholders = graph_module.graph.find_nodes(op="placeholder")
    used_indices = [index for index, placeholder in enumerate(placeholders) if placeholder.users]
    for placeholder in placeholders:
        if not placeholder.users:
            graph_module.graph.erase_node(placeholder)
    matmul_rewrites.mark_onednn_fallbacks(graph_module.graph)
    graph_module.recompile()

    # The lock makes one worker compile a graph, while the others wait and then hit the cache.
    used_inputs = [example_inputs[index] for index in used_indices]
    input_shapes = [tensor.shape for tensor in used_inputs]
    digest = hashlib.sha256(f"{graph_module.code}{input_shapes}".encode()).hexdigest()
    with FileLock(Path(cache_dir(), f"offsweep-{digest[:16]}.lock")):
        options = GPU_OPTIONS if noise.is_cuda else CPU_OPTIONS
        compiled_graph = torch._inductor.compile(graph_module, [*used_inputs], options)

    def run_compiled_graph(
        state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
    ) -> Metrics:
        inputs = flatten_inputs(state, batch, noise, hyper)
        outputs = compiled_graph(*[inputs[index] for index in used_indices])
        return dict(zip(metric_names, outputs, strict=True))

    return run_compiled_graph
