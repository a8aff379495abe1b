"""A pass that is replayed as a CUDA graph, since launching its kernels takes longer than running them."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphRunner:
    """Captures a pass in the first `run`, and replays it in later ones.

    `waits_on_host` turns true if the pass reads a result on the host. It cannot then be captured, so call it directly.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output = torch.empty(0)
        self.waits_on_host = False

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """Always pass the same `forward`, whose inputs are changed in place. The next call overwrites the result."""
        if self._graph is not None:
            self._graph.replay()
            return self._output
        stream = _capture_stream(self._device)
        output = self._warm_up(forward, stream)
        if not self.waits_on_host:  # capturing runs no kernel, so the pass has still happened only once
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._output = forward()
        return output

    def _warm_up(self, forward: Callable[[], Tensor], stream: torch.cuda.Stream) -> Tensor:
        torch.cuda.synchronize(self._device)
        with warnings.catch_warnings(record=True, action="always") as caught, torch.cuda.stream(stream):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = forward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize(self._device)
        self.waits_on_host = any("called a synchronizing" in str(warning.message) for warning in caught or [])
        return output


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
