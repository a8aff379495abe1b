"""The optimizer overlaps the next step: background threads update units in forward order meanwhile.

One thread uses the host's cores, and another may send state through the GPU. Their kernels give the same bits, so it
does not matter which of them takes a window.

The forward pass waits only for weights. So some units may have their moments deferred: the first pass leaves those as
they were, and a second pass writes them while the GPU is busy with the backward pass.

Invariant: nothing reads a unit's host weights before `wait_for_weights`, or overwrites its host gradients before
`wait_for_moments`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numba
import numpy as np
import torch
from torch import Tensor

from megatune_engine.errors import CapacityError
from megatune_engine.optimizer.adamw import AdamWConstants, Kernel, Writes
from megatune_engine.optimizer.backlog import Backlog, Window
from megatune_engine.optimizer.device_adamw import choose_kernel
from megatune_engine.optimizer.host_adamw import update_on_host
from megatune_engine.optimizer.staging import Staging
from megatune_engine.reports import Message, Reporter
from megatune_engine.store.device_cache import DeviceCache
from megatune_engine.store.host_store import Arrays, HostStore
from megatune_engine.store.units import Block, Unit
from megatune_engine.system.machine import usable_cores
from megatune_engine.system.seeds import derive_seed
from megatune_engine.system.streams import Streams

_DEVICE_WINDOW = 2**30  # elements updated at once on the GPU, whose kernel numbers them in 32 bits
_HOST_WINDOWS = 4  # the host's window is this many of the GPU's: its cores need longer runs to stay busy


class Optimizer:
    def __init__(
        self,
        store: HostStore,
        streams: Streams,
        seed: int,
        report: Reporter = lambda report: None,
        cores: int | None = None,
    ) -> None:
        self.steps = 0  # updates applied so far
        self._store, self._streams, self._seed, self._report = store, streams, seed, report
        self._device_kernel = choose_kernel(store, streams.device, report)
        self._first_pass, self._second_pass = Backlog({}), Backlog({})
        self._working: list[Future[None]] = []
        self._staging: Staging | None = None
        self._host_window: int | None = None
        self._can_stage = not store.disk
        self._threads = ThreadPoolExecutor(
            2,
            "optimizer",
            initializer=numba.set_num_threads,
            initargs=(_host_threads(streams.device, cores or usable_cores()),),
        )

    def share_with_gpu(self, cache: DeviceCache, window: int | None) -> None:
        """Let the GPU take windows of this many elements from the units outside `cache`, until `leave_gpu`."""
        if not window or not self._can_stage:
            return
        try:
            self._staging = Staging(self._store, self._on_host(cache), window, self._streams)
            self._host_window = _HOST_WINDOWS * window
        except CapacityError as refusal:
            self._can_stage = False
            self._report(
                Message(f"The host updates the streamed weights alone, and slower. {refusal}", "warn")
            )

    def leave_gpu(self) -> None:
        self.wait()
        self._staging = self._host_window = None

    def step(
        self,
        cache: DeviceCache,
        cached_gradients: Mapping[Block, Tensor],
        learning_rate: float,
        weight_decay: float,
        scale: float,
        deferred_units: int = 0,
    ) -> None:
        """Start an update from these gradients and those in the store, and return at once.

        The units whose moments are deferred are the first outside `cache`, since their next gradients come last.
        """
        self._join()
        self.steps += 1
        update = AdamWConstants.at(self.steps, learning_rate, weight_decay, scale)
        on_host = self._on_host(cache)
        deferred = [] if self._store.disk else on_host[:deferred_units]
        if self._store.disk:
            self._store.disk.expect([block for unit in on_host for block in unit.trained_blocks])
        self._first_pass = Backlog(
            dict.fromkeys(on_host, Writes.ALL) | dict.fromkeys(deferred, Writes.WEIGHTS)
        )
        self._second_pass = Backlog(dict.fromkeys(reversed(deferred), Writes.MOMENTS))
        on_device = functools.partial(self._apply, self._device_kernel, update)
        self._start(lambda: self._work_on_host(update))
        if staging := self._staging:
            self._start(lambda: staging.work_on(self._first_pass, on_device))
        for block, gradient in cached_gradients.items():
            cache.dirty = True
            arrays = dataclasses.replace(cache.arrays[block], gradient=gradient)
            for elements in block.windows(_DEVICE_WINDOW):
                on_device(block, elements, arrays[elements])

    def has_new_weights(self, unit: Unit) -> bool:
        return self._first_pass.is_done_with(unit)

    def wait_for_weights(self, unit: Unit) -> None:
        self._first_pass.wait_for(unit)

    def wait_for_moments(self, unit: Unit) -> None:
        self._first_pass.wait_for(unit)
        self._second_pass.wait_for(unit)

    def wait(self) -> None:
        self._join()
        if self._store.disk:
            self._store.disk.flush()

    def close(self) -> None:
        self._threads.shutdown()
        self._staging = None

    def _on_host(self, cache: DeviceCache) -> list[Unit]:
        return [unit for unit in self._store.units.in_order if unit.trained_blocks and unit not in cache]

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as failure:
                self._first_pass.fail(failure)
                self._second_pass.fail(failure)
                raise

        self._working.append(self._threads.submit(run))

    def _join(self) -> None:
        for work in self._working:
            work.result()
        self._working = []

    def _work_on_host(self, update: AdamWConstants) -> None:
        for window in self._first_pass.take(self._host_window):
            self._update_window(window, update)
            self._first_pass.finish(window)
        for window in self._second_pass.take(None):
            # The GPU's last windows may still be reading the old moments.
            self._first_pass.wait_for(window.unit)
            self._update_window(window, update)
            self._second_pass.finish(window)

    def _update_window(self, window: Window, update: AdamWConstants) -> None:
        disk, block = self._store.disk, window.block
        kernel = functools.partial(update_on_host, writes=window.writes)
        for elements, staged in disk.visit(block) if disk else [(window.elements, {})]:
            at_hand = dataclasses.replace(self._store.arrays[block][elements], **staged)
            self._apply(kernel, update, block, elements, at_hand)

    def _apply(
        self, kernel: Kernel, update: AdamWConstants, block: Block, elements: slice, arrays: Arrays
    ) -> None:
        """Run `kernel` on `arrays`, which hold these `elements` of the block. Only its matrices get weight decay."""
        key = derive_seed(self._seed, "rounding", self.steps, next(iter(block.places))) + elements.start
        length, compact = len(arrays.weight), self._store.layouts[block] == "compact"
        decayed = min(max(block.decayed - elements.start, 0), length)
        undecayed = update._replace(decay=np.float32(1))
        for start, end, constants in ((0, decayed, update), (decayed, length, undecayed)):
            if start < end:
                kernel(arrays[start:end], constants, round_weights=compact, noise_key=(key + start) % 2**32)


def _host_threads(device: torch.device, cores: int) -> int:
    """Beside a GPU, leave two cores to the threads that launch its kernels."""
    wanted = torch.get_num_threads() if device.type == "cpu" else cores - 2
    return max(1, min(wanted, cores, numba.config.NUMBA_NUM_THREADS))
