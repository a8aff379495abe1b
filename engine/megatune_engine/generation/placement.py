"""Where a model's layers live during generation: on the GPU, there but packed, or on the host."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from megatune_engine.errors import CapacityError
from megatune_engine.generation.inference_memory import CPU_WORKING_BYTES
from megatune_engine.store.units import Unit, Units
from megatune_engine.streaming.experts_on_demand import on_demand_group

_BUFFERS = 2  # of the weight feed
# The time to fetch a byte from the host, and to decode one and read it, against reading it from GPU memory.
_FETCHING, _DECODING = 40, 3
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Placement:
    streamed_layers: tuple[int, ...] = ()
    packed_layers: tuple[int, ...] = ()  # they stay on the GPU, and are decoded in every pass
    working_bytes: int = 0  # what the weights leave for caches and activations

    @property
    def fed_layers(self) -> list[int]:
        """Those that get their weights anew in every pass."""
        return sorted({*self.streamed_layers, *self.packed_layers})


def place_on_cpu(units: Units, movable: Sequence[int], least: int) -> Placement:
    packed = tuple(index for index in movable if units.layers[index].unpacked_bytes)
    is_small = sum(unit.unpacked_bytes for unit in units.layers) <= CPU_WORKING_BYTES
    return Placement((), () if is_small else packed, max(least, CPU_WORKING_BYTES))


def place_on_gpu(units: Units, movable: Sequence[int], *, least: int, wanted: int, budget: int) -> Placement:
    """For work that needs `wanted` bytes at once, or `least` a piece.

    Streaming one more layer slows every pass, but the room that it frees may save whole batches.
    """
    decoded = sum(unit.decoded_bytes for unit in units.in_order)
    costs: dict[Placement, int] = {}
    for streamed, packed in _choices(units, movable):
        # Before the work starts, a layer that is decoded once is there packed too.
        held = set(units.layers).difference(units.layers[index] for index in (*streamed, *packed))
        decoding = max((unit.bytes for unit in held if unit.unpacked_bytes), default=0)
        if (working := budget - weight_bytes(units, Placement(streamed, packed))) >= max(least, decoding):
            a_pass = decoded + _FETCHING * sum(units.layers[index].bytes for index in streamed)
            a_pass += _DECODING * sum(units.layers[index].unpacked_bytes for index in (*streamed, *packed))
            costs[Placement(streamed, packed, working)] = math.ceil(wanted / working) * a_pass
    if not costs:
        raise CapacityError(
            f"One sequence needs {least / 1e9:.1f} GB beside the model's embeddings and two layers, and the GPU has "
            f"{budget / 1e9:.1f} GB free. Use shorter prompts or replies."
        )
    return min(costs, key=costs.__getitem__)


def weight_bytes(units: Units, placement: Placement) -> int:
    """On the GPU, with the buffers of the weight feed."""
    streamed = [units.layers[index] for index in placement.streamed_layers]
    packed = [units.layers[index] for index in placement.packed_layers]
    fed = {*streamed, *packed}
    held = sum(unit.decoded_bytes for unit in units.in_order if unit not in fed)
    arriving = _BUFFERS * max((unit.without_experts.bytes for unit in streamed), default=0)
    decoding = max((unit.without_experts.unpacked_bytes for unit in fed), default=0)
    return held + sum(unit.bytes for unit in packed) + arriving + decoding + _on_demand_bytes(fed)


def free_gpu_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device) - torch.cuda.memory_reserved(device)
    return int(min(free, allowed) * USABLE_SHARE)


def _on_demand_bytes(layers: set[Unit]) -> int:
    sparse = [unit for unit in layers if unit.expert_count]
    if not sparse:
        return 0
    group = on_demand_group(max(sparse, key=lambda unit: unit.bytes))
    return _BUFFERS * group.bytes + group.unpacked_bytes


def _choices(units: Units, movable: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The layers to stream, and those to keep packed."""
    yield (), ()
    for count in range(len(movable) + 1):
        # Spread evenly, so that resident layers compute while streamed ones arrive.
        streamed = tuple(movable[number * len(movable) // count] for number in range(count))
        others = (index for index in movable if index not in streamed)
        yield streamed, tuple(index for index in others if units.layers[index].unpacked_bytes)
