"""The three streams: weights up, compute, gradients down. Nothing else in the engine touches a stream.

Invariant: memory that crosses streams travels with an event. Whoever reads what a transfer wrote, or reuses
what it read, first waits for the event that the transfer returned.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from megatune_engine.reports import Message, Reporter
from megatune_engine.system import host_memory
from megatune_engine.system.devices import resolve_device

StreamEvent = Any  # opaque outside this module; None has always happened
Copies = Iterable[tuple[Tensor, Tensor]]  # (to, from)


class Streams:
    """With no GPU the schedule is the same, and every copy is done by the time it returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, copies: Copies, *after: StreamEvent) -> StreamEvent:
        _copy(copies)

    def download(self, copies: Copies, *after: StreamEvent) -> StreamEvent:
        _copy(copies)

    def record_event(self) -> StreamEvent:
        """An event that follows all the computation queued so far."""

    def wait(self, event: StreamEvent) -> None:
        """Hold later computation back until `event`. The calling thread goes on."""

    def block_until(self, event: StreamEvent) -> None:
        """Block the calling thread until a transfer has ended."""

    def synchronize(self) -> None:
        """Block the calling thread until the device is idle."""

    def another(self) -> "Streams":
        """A second set of three streams, with a higher priority, for another thread to use within `computing`."""
        return Streams(self.device)

    def computing(self) -> AbstractContextManager[object]:
        """Within it, the calling thread's kernels go to this compute stream."""
        return contextlib.nullcontext()

    def pin(self, tensor: Tensor) -> bool:
        """Let transfers to and from `tensor` run asynchronously, until `close`. If that is refused, they block."""
        return True

    def close(self) -> None:
        """Synchronize, and unpin everything."""


class CudaStreams(Streams):
    def __init__(
        self,
        device: torch.device,
        compute: torch.cuda.Stream | None = None,
        report: Reporter = lambda report: None,
    ) -> None:
        super().__init__(device)
        self._report = report
        self._refused: set[int] = set()  # by address
        torch.cuda.set_device(device)
        self.compute = compute or torch.cuda.current_stream(device)
        self.up = torch.cuda.Stream(device)
        self.down = torch.cuda.Stream(device)
        self._pinned: dict[int, Tensor] = {}  # by address
        # Freeing memory that is still registered makes later CUDA calls fail, so unpin it even without `close`.
        weakref.finalize(self, _unpin, self._pinned).atexit = False

    def upload(self, copies: Copies, *after: StreamEvent) -> StreamEvent:
        return self._transfer(self.up, copies, after)

    def download(self, copies: Copies, *after: StreamEvent) -> StreamEvent:
        return self._transfer(self.down, copies, after)

    def record_event(self) -> StreamEvent:
        return self.compute.record_event()

    def wait(self, event: StreamEvent) -> None:
        if event is not None:
            self.compute.wait_event(event)

    def block_until(self, event: StreamEvent) -> None:
        event.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def another(self) -> Streams:
        return CudaStreams(self.device, torch.cuda.Stream(self.device, priority=-1))

    def computing(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self.compute)

    def pin(self, tensor: Tensor) -> bool:
        if tensor.data_ptr() in self._refused:
            return False
        if tensor.data_ptr() in self._pinned or tensor.is_pinned() or not tensor.nbytes:
            return True
        host_memory.touch(tensor)
        if error := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
            # The next kernel to be launched reports the error once more.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self.device)
            if not self._refused:
                pinned_bytes = sum(each.nbytes for each in self._pinned.values())
                self._report(Message(_unpinned_warning(pinned_bytes, error), "warn"))
            self._refused.add(tensor.data_ptr())
            return False
        self._pinned[tensor.data_ptr()] = tensor
        return True

    def close(self) -> None:
        self.synchronize()
        _unpin(self._pinned)

    def _transfer(
        self, stream: torch.cuda.Stream, copies: Copies, after: Iterable[StreamEvent]
    ) -> StreamEvent:
        for event in after:
            if event is not None:
                stream.wait_event(event)
        with torch.cuda.stream(stream):
            _copy(copies)
        # A thread that waits for a blocking event sleeps, where it would otherwise spin.
        return stream.record_event(torch.cuda.Event(blocking=True))


def open_streams(name: str, report: Reporter = lambda report: None) -> Streams:
    """`name` is `auto`, `cpu`, `cuda` or `cuda:N`."""
    device = torch.device(resolve_device(name))
    return CudaStreams(device, report=report) if device.type == "cuda" else Streams(device)


def use_expandable_segments() -> None:
    """Let PyTorch's allocator grow its segments, since rows of many lengths would fragment fixed ones.

    Call it before CUDA starts. It does nothing if the operator has configured the allocator.
    """
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def default_generator(device: torch.device) -> torch.Generator:
    """The generator that dropout draws from on this device."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def compute_dtype(*, on_gpu: bool) -> torch.dtype:
    """On most CPUs, bf16 is many times slower than fp32."""
    return torch.bfloat16 if on_gpu else torch.float32


def _unpinned_warning(pinned: int, error: int) -> str:
    return (
        f"CUDA would pin no more than {pinned / 1e9:.1f} GB of host memory (error {error}), so the rest travels "
        "unpinned and more slowly. Free some memory, or lift the worker's limit on locked memory (ulimit -l)."
    )


def _unpin(pinned: dict[int, Tensor]) -> None:
    for address in pinned:
        torch.cuda.cudart().cudaHostUnregister(address)
    pinned.clear()


def _copy(copies: Copies) -> None:
    for target, source in copies:
        target.copy_(source, non_blocking=True)
