"""How fast a device computes and moves bytes, measured on the device itself."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

_SUSTAINED = 0.85  # of a short burst of matrix products, after which a GPU reaches its power limit


@dataclass(frozen=True)
class Rates:
    """Each is per second."""

    flops: float  # of large matrix products, sustained
    memory_bytes: float  # read and written on the device
    bus_bytes: float  # from the host to the device


@functools.cache
def measure_rates(device: str) -> Rates | None:
    """Measuring takes a fraction of a second. None if the GPU is too full for it."""
    return _measure_cpu() if device == "cpu" else _measure_gpu(device)


def _measure_cpu() -> Rates:
    import numpy as np

    side, array = 512, np.ones(2**23, np.float32)
    matrix, target = np.ones((side, side), np.float32), np.ones_like(array)
    copying = array.nbytes / _seconds(lambda: np.copyto(target, array))
    return Rates(2 * side**3 / _seconds(lambda: matrix @ matrix), 2 * copying, copying)


def _measure_gpu(device: str) -> Rates | None:
    import torch

    def seconds(work: Callable[[], object], times: int) -> float:
        def repeat() -> None:
            for _ in range(times):
                work()
            torch.cuda.synchronize(device)

        return _seconds(repeat) / times

    def measure() -> Rates:
        side, generator = 8192, torch.Generator(device).manual_seed(0)
        matrix = torch.randn(side, side, dtype=torch.bfloat16, device=device, generator=generator)
        result, on_host = torch.empty_like(matrix), torch.empty(2**25, dtype=torch.uint8, pin_memory=True)
        arrived = result.view(-1).view(torch.uint8)[: len(on_host)]
        return Rates(
            _SUSTAINED * 2 * side**3 / seconds(lambda: torch.mm(matrix, matrix.T, out=result), 8),
            2 * matrix.nbytes / seconds(lambda: result.copy_(matrix), 32),
            on_host.nbytes / seconds(lambda: arrived.copy_(on_host, non_blocking=True), 8),
        )

    try:
        return measure()
    except RuntimeError:  # out of memory, on the GPU or for pinning
        return None
    finally:
        torch.cuda.empty_cache()


def _seconds(work: Callable[[], object]) -> float:
    """The best of a few, since the first includes setting up."""
    found = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        found.append(time.perf_counter() - began)
    return min(found)
