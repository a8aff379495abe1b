"""How long the device works on each unit in a step. The constants come from the benchmarks' profiles."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatune_engine.planning.layer_size import LayerSize, measure_attention, measure_layer
from megatune_engine.planning.training_memory import TrainingMemory
from megatune_engine.planning.workload import Workload
from megatune_engine.store.units import Unit
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.rates import Rates

# Both by whether the layer is compiled.
_PASSES_OVER_VALUES = {True: 4.0, False: 16.0}  # by the kernels between the matrix products, going forward
_SECONDS_TO_LAUNCH = {True: 6e-4, False: 1.2e-3}  # a layer's forward pass, however few its tokens
_PASSES_FOR_ADAPTERS = 3.0
_RECOMPUTED = {True: 0.7, False: 1.0}  # of the products. The compiler skips the last
# Against matrix products, attention runs at 0.84 of the speed on a row of 131,072 tokens and at 0.56 on rows of 2,048.
# That fits one speed, and a fixed cost for each query that is worth this many more keys.
_ATTENTION_SPEED, _OVERHEAD_IN_KEYS = 0.84, 512
_ATTENTION_BACKWARD = 3.5  # in forward passes, with the recomputation
_WASTED_ROWS = 96  # of an expert's product, whose tokens never fill its last tile
_PASSES_FOR_GROUPS = 14  # over each copy of a token: to gather it, and to add its result in fp32
_PASSES_OVER_LOGITS = {True: 5, False: 40}
_SUMMING_BYTES = 12  # for each trained parameter in each micro-batch, or each chunk of logits


class UnitTimes(NamedTuple):
    """In seconds, for each unit in order. The head's work is all in `head`."""

    forward: NDArray[np.float64]
    backward: NDArray[np.float64]
    recomputing: NDArray[np.float64]  # the part of the backward pass that keeping projections saves
    attending: NDArray[np.float64]  # and the part that keeping attention's results saves
    head: float


def unit_times(memory: TrainingMemory, workload: Workload, plan: StepPlan, rates: Rates) -> UnitTimes:
    timer = _Timer(memory, workload, plan, rates)
    layers = {unit: n for n, unit in enumerate(memory.units.layers)}
    times = [
        timer.layer(unit, layers[unit]) if unit in layers else (0, 0, 0, 0) for unit in memory.units.in_order
    ]
    forward, backward, recomputing, attending = np.array(times, dtype=np.float64).T
    return UnitTimes(forward, backward, recomputing, attending, timer.head())


class _Timer:
    def __init__(self, memory: TrainingMemory, workload: Workload, plan: StepPlan, rates: Rates) -> None:
        self._memory, self._workload, self._plan, self._rates = memory, workload, plan, rates
        self._tokens, self._itemsize = workload.tokens_per_step, memory.units.dtype.itemsize
        self._batches = -(-self._tokens // max(plan.micro_batch_tokens, workload.typical_row))
        self._compiled = plan.compiled and not plan.tiles(workload.typical_row)

    def layer(self, unit: Unit, index: int) -> tuple[float, float, float, float]:
        memory = self._memory
        rates = self._rates
        is_grouped = bool(self._plan.expert_group and unit.expert_count)
        size, rest = (measure_layer(part, memory.top_k) for part in (unit, unit.without_experts))
        trips = self._plan.expert_trips(self._tokens) if is_grouped else self._batches
        products = 2 * size.active_parameters * self._tokens / rates.flops
        products += 2 * (size.parameters - rest.parameters) * _WASTED_ROWS * trips / rates.flops
        attention, between = self._attention(index), self._between_products(size)
        launching = _SECONDS_TO_LAUNCH[self._compiled] * self._batches
        decoding = 1.5 * unit.unpacked_bytes / rates.memory_bytes * (trips if is_grouped else 1)

        recomputing = _RECOMPUTED[self._compiled] * products
        forward = products + attention + between
        backward = products * (1 if memory.has_adapter else 2) + recomputing
        backward += _ATTENTION_BACKWARD * attention + 3 * between
        backward += _SUMMING_BYTES * unit.trained_size * trips / rates.memory_bytes
        if is_grouped:  # the backward pass routes the tokens once more
            moving = (
                _PASSES_FOR_GROUPS * self._tokens * memory.top_k * memory.hidden_bytes / rates.memory_bytes
            )
            routing = 2 * rest.active_parameters * self._tokens / rates.flops
            forward += moving
            backward += 1.3 * moving + routing + attention + self._between_products(rest)
        forward, backward = max(forward, launching) + decoding, max(backward, 3 * launching) + decoding
        can_keep = self._plan.tiles(self._workload.typical_row) and memory.attention_bytes[index]
        return forward, backward, recomputing, attention if can_keep else 0.0

    def head(self) -> float:
        memory, rates = self._memory, self._rates
        scored = self._tokens * self._workload.trained_share
        logits = scored * memory.logits
        products = (4 if memory.has_adapter else 6) * logits * memory.config.hidden_size / rates.flops
        moved = _PASSES_OVER_LOGITS[self._plan.compiled] * logits * self._itemsize
        chunks = max(self._batches, scored / self._plan.head_chunk_tokens)
        moved += _SUMMING_BYTES * memory.units.head.trained_size * chunks
        return products + moved / rates.memory_bytes

    def _between_products(self, size: LayerSize) -> float:
        passes = _PASSES_OVER_VALUES[self._compiled] + _PASSES_FOR_ADAPTERS * self._memory.has_adapter
        return passes * size.values * self._itemsize * self._tokens / self._rates.memory_bytes

    def _attention(self, index: int) -> float:
        if not (size := measure_attention(self._memory.config, index)):
            return 0.0
        row = self._workload.typical_row
        keys = min(row / 2, size.window or row) + _OVERHEAD_IN_KEYS
        return 4 * size.width * keys * self._tokens / (_ATTENTION_SPEED * self._rates.flops)
