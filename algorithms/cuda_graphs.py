"""CUDA graphs, which launch a recorded sequence of kernels with one call from the host."""

import gc
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")


class GraphCache(Generic[Key, Result]):
    """Wraps `function`, and replays one CUDA graph for each value of its argument.

    Calls with equal arguments must read and write the same tensors, and return equal results.
    """

    def __init__(self, function: Callable[[Key], Result]) -> None:
        self._function = function
        self._graphs: dict[Key, tuple[torch.cuda.CUDAGraph, Result]] = {}
        self._stream = torch.cuda.Stream()
        # No tensor outlives a replay, so the graphs can share their memory.
        self._memory_pool = torch.cuda.graph_pool_handle()

    def __call__(self, key: Key) -> Result:
        if key not in self._graphs:
            return self._run_and_capture(key)
        graph, result = self._graphs[key]
        graph.replay()
        return result

    def _run_and_capture(self, key: Key) -> Result:
        """Run the function, which compiles it and allocates its buffers, and then record it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._function(key)
        gc.collect()  # an earlier population's graphs must not be freed during the capture
        graph = torch.cuda.CUDAGraph()
        # This synchronises the device. `thread_local` lets a checkpoint's thread free its tensors.
        with torch.cuda.graph(graph, self._memory_pool, self._stream, "thread_local"):
            self._function(key)
        self._graphs[key] = graph, result
        return result
