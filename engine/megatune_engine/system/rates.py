"""How fast a device computes and moves bytes: measured on it, or from a table of cards."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from megatune_engine.errors import ConfigError

_SUSTAINED = 0.85  # of a short burst of matrix products, after which a GPU reaches its power limit


@dataclass(frozen=True)
class Rates:
    """Each is per second."""

    flops: float  # of large matrix products, sustained
    memory_bytes: float  # read and written on the device
    bus_bytes: float  # from the host to the device


@dataclass(frozen=True)
class Card:
    name: str
    gigabytes: int
    rates: Rates
    unified_memory: bool = False


_PCIE_4, _PCIE_5 = 2.4e10, 4.8e10
# The H100's rates are measured, and the H200's are checked against recorded runs. The others' are their makers'
# peaks, less what such cards lose in practice.
CARDS = (
    Card("RTX 4090", 24, Rates(1.5e14, 0.9e12, _PCIE_4)),
    Card("RTX 3090", 24, Rates(6.5e13, 0.83e12, _PCIE_4)),
    Card("RTX 5090", 32, Rates(1.9e14, 1.5e12, _PCIE_5)),
    Card("L40S", 48, Rates(2.0e14, 0.7e12, _PCIE_4)),
    Card("RTX A6000", 48, Rates(1.15e14, 0.68e12, _PCIE_4)),
    Card("H100", 80, Rates(6.6e14, 3.0e12, _PCIE_5)),
    Card("A100", 80, Rates(2.5e14, 1.75e12, _PCIE_4)),
    Card("RTX PRO 6000", 96, Rates(3.6e14, 1.5e12, _PCIE_5)),
    Card("H200", 141, Rates(6.6e14, 4.2e12, _PCIE_5)),
    Card("B200", 180, Rates(1.4e15, 6.8e12, _PCIE_5)),
    Card("DGX Spark", 128, Rates(8e13, 0.23e12, 6e10), unified_memory=True),
)
TYPICAL_CPU = Rates(6e10, 1e10, 5e9)


def card_named(name: str) -> Card:
    """By its name or the end of it, in any case: `4090`, `rtx-4090`."""
    if found := [
        card for card in CARDS if _plain(name) in (_plain(card.name), _plain(card.name.split()[-1]))
    ]:
        return found[0]
    known = ", ".join(card.name for card in CARDS)
    raise ConfigError(
        f"There are no figures for a GPU named {name!r}. The known ones are {known}.", param="gpu"
    )


def card_of_size(gpu_bytes: int) -> Card:
    """The usual card with about this much memory."""
    separate = (card for card in CARDS if not card.unified_memory)
    return min(separate, key=lambda card: abs(card.gigabytes * 10**9 - gpu_bytes))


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


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()
