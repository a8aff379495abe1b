"""Where a model's layers live during generation: on the GPU, there but packed, or on the host."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from megatune_engine.errors import CapacityError
from megatune_engine.generation.inference_memory import CPU_WORKING_BYTES
from megatune_engine.store.units import Unit, Units
from megatune_engine.streaming.experts_on_demand import on_demand_group

_BUFFERS = 2  # of the weight feed
# Costs of a byte of weights in a pass, as multiples of the time to read it from GPU memory.
_FETCH_COST = 40  # to fetch it from the host
_DECODE_COST = 3  # to decode it and read it
_DISPATCH_COST = 20  # the host's work on experts that come on demand, for each decoded byte
# From this many replies on, a pass chooses so many experts that the host's work takes longer than decoding them all.
_MANY_REPLIES = 8
USABLE_SHARE = 0.9  # of the GPU's free memory


@dataclass(frozen=True)
class Placement:
    streamed_layers: tuple[int, ...] = ()
    packed_layers: tuple[int, ...] = ()  # they stay on the GPU, and are decoded in every pass
    working_bytes: int = 0  # what the weights leave for caches and activations
    decodes_all_experts: bool = False  # of the packed layers, and not only those that a pass chooses

    @property
    def fed_layers(self) -> list[int]:
        """The layers that the weight feed gives their weights in every pass."""
        return sorted({*self.streamed_layers, *self.packed_layers})

    def on_demand(self, units: Units) -> list[int]:
        """The layers whose experts are fetched only once the router has chosen them. The host waits for that choice."""
        layers = self.streamed_layers if self.decodes_all_experts else self.fed_layers
        return [index for index in layers if units.layers[index].expert_count]

    def arriving(self, units: Units) -> dict[int, Unit]:
        """What each fed layer gets before it runs."""
        whole = {index: units.layers[index] for index in self.fed_layers}
        return whole | {index: whole[index].without_experts for index in self.on_demand(units)}


def place_on_cpu(units: Units, movable: Sequence[int], least: int) -> Placement:
    """Nothing streams. Quantized layers stay packed, unless they are small enough to decode once."""
    packed = tuple(index for index in movable if units.layers[index].unpacked_bytes)
    is_small = sum(unit.unpacked_bytes for unit in units.layers) <= CPU_WORKING_BYTES
    return Placement((), () if is_small else packed, max(least, CPU_WORKING_BYTES))


def place_on_gpu(
    units: Units, movable: Sequence[int], *, least: int, wanted: int, budget: int, replies: int = 1
) -> Placement:
    """The placement within `budget` that should be quickest. Only `movable` layers may stream or stay packed.

    Beside the weights, the work needs `wanted` bytes to run as one batch, and `least` for its largest sequence alone.
    Streaming one more layer slows every pass, but the room that it frees may save whole batches.
    """
    costs: dict[Placement, int] = {}
    is_batch = replies >= _MANY_REPLIES
    for choice in _choices(units, movable, may_decode_all=is_batch):
        # While a resident layer is decoded at the start, its packed form needs room too.
        held = set(units.layers).difference(units.layers[index] for index in choice.fed_layers)
        decoding = max((unit.bytes for unit in held if unit.unpacked_bytes), default=0)
        if (working := budget - weight_bytes(units, choice)) >= max(least, decoding):
            batches = math.ceil(wanted / working)
            costs[replace(choice, working_bytes=working)] = batches * _pass_cost(
                units, choice, is_batch=is_batch
            )
    if not costs:
        raise CapacityError(
            f"One sequence needs {least / 1e9:.1f} GB beside the model's embeddings and two layers, and the GPU has "
            f"{budget / 1e9:.1f} GB free. Use shorter prompts or replies."
        )
    return min(costs, key=costs.__getitem__)


def weight_bytes(units: Units, placement: Placement) -> int:
    """The GPU memory that the weights take, including the buffers of the weight feed."""
    streamed = [units.layers[index] for index in placement.streamed_layers]
    packed = [units.layers[index] for index in placement.packed_layers]
    fed = {*streamed, *packed}
    held = sum(unit.decoded_bytes for unit in units.in_order if unit not in fed)
    arriving = _BUFFERS * max((unit.without_experts.bytes for unit in streamed), default=0)
    decoding = max((unit.unpacked_bytes for unit in placement.arriving(units).values()), default=0)
    on_demand = _on_demand_bytes([units.layers[index] for index in placement.on_demand(units)])
    return held + sum(unit.bytes for unit in packed) + arriving + decoding + on_demand


def free_gpu_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device) - torch.cuda.memory_reserved(device)
    return int(min(free, allowed) * USABLE_SHARE)


def _pass_cost(units: Units, placement: Placement, *, is_batch: bool) -> int:
    layers = units.layers
    cost = sum(unit.decoded_bytes for unit in units.in_order)
    cost += _FETCH_COST * sum(layers[index].bytes for index in placement.streamed_layers)
    cost += _DECODE_COST * sum(layers[index].unpacked_bytes for index in placement.fed_layers)
    if is_batch:
        cost += _DISPATCH_COST * sum(layers[index].decoded_bytes for index in placement.on_demand(units))
    return cost


def _on_demand_bytes(sparse: Sequence[Unit]) -> int:
    if not sparse:
        return 0
    group = on_demand_group(max(sparse, key=lambda unit: unit.bytes))
    return _BUFFERS * group.bytes + group.unpacked_bytes


def _choices(units: Units, movable: Sequence[int], *, may_decode_all: bool) -> Iterator[Placement]:
    yield Placement()
    for count in range(len(movable) + 1):
        # Spread evenly, so that resident layers compute while streamed ones arrive.
        streamed = tuple(movable[number * len(movable) // count] for number in range(count))
        others = (index for index in movable if index not in streamed)
        packed = tuple(index for index in others if units.layers[index].unpacked_bytes)
        yield Placement(streamed, packed)
        if may_decode_all and packed:
            yield Placement(streamed, packed, decodes_all_experts=True)
