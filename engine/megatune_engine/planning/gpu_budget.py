"""Dividing the GPU's memory, starting with the uses that gain the most speed.

First a large enough micro-batch, then the activations. What is left can cache units, so that a step waits less for
their updates, or keep projections, so that it recomputes less. Every split of it is timed, and the fastest is taken.
A step that would still wait long may trade some of its micro-batch for more cache.
Only the embedding may be cached at the activations' expense, since the whole step waits for its update.
Rows that run in tiles keep attention's results in place of projections, and may use the host's spare memory for them.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from megatune_engine.optimizer.staging import staging_bytes
from megatune_engine.planning.step_shapes import leaner_shapes, step_shapes
from megatune_engine.planning.step_time import StepTime
from megatune_engine.planning.training_memory import TrainingMemory
from megatune_engine.planning.workload import Workload
from megatune_engine.spec import StateLayout
from megatune_engine.streaming.plan import StepPlan

_UPDATE_WINDOW = 2**23  # parameters that the GPU updates at a time, where it shares the update
# A plan with one of these options must be faster by this factor to be chosen.
_GAIN_WORTH_PINNING = 1.01  # state must be pinned before the GPU can share its update
_GAIN_WORTH_DEFERRING = 1.005  # a second pass over the state is more work for the host
_GAIN_WORTH_SPILLING = 1.04  # a cache that displaces activations takes as much pinned host memory for them
_GAIN_WORTH_SMALLER_PRODUCTS = 1.04  # they run a little slower, which the estimate of a step leaves out
# The GPU keeps the page tables of pinned memory: 1.4 GB of them for DeepSeek-V3.
PINNED_A_BYTE_OF_PAGE_TABLE = 512

Allocation = tuple[StepPlan, dict[str, int]]


def allocate_gpu_memory(
    memory: TrainingMemory,
    workload: Workload,
    layout: StateLayout,
    budget: int,
    cores: int,
    *,
    on_disk: bool,
    kept_free: int = 0,
    host_room: int = 0,
) -> Allocation:
    """The fastest plan within `budget` bytes of the GPU, and what it uses them for.

    `kept_free` bytes of the budget go to activations before any goes to a larger micro-batch.
    Nothing is kept or cached at the cost of more than `host_room` bytes of spilled activations.
    """
    allocator = _Allocator(memory, workload, layout, budget, host_room)
    time = StepTime(memory, workload, cores)
    activations = memory.activation_bytes(workload.tokens_per_step)
    # The buffers of a shared update stay on the GPU between steps.
    can_share = not on_disk and workload.gpu_between_steps + staging_bytes(_UPDATE_WINDOW) <= budget

    def allocations(shapes: list[StepPlan]) -> list[Allocation]:
        found: list[Allocation] = []
        for shape in shapes:
            found += allocator.ways_to_fill(shape)
            sharing = replace(shape, update_window=_UPDATE_WINDOW)
            if can_share and sum(memory.transient_bytes(sharing, workload).values()) <= budget - kept_free:
                found += allocator.ways_to_fill(sharing)
        if not on_disk:
            found += [
                (replace(step, deferred_units=time.most_units_to_defer(step)), needs) for step, needs in found
            ]
        return found

    def cost(allocation: Allocation) -> tuple[float, int]:
        step, needs = allocation
        seconds = time.seconds(step)
        seconds *= _GAIN_WORTH_PINNING if step.update_window else 1
        seconds *= _GAIN_WORTH_DEFERRING if step.deferred_units else 1
        seconds *= _GAIN_WORTH_SPILLING if step.cached_units and needs["activations"] < activations else 1
        return seconds, -step.cached_units

    shapes = step_shapes(memory, workload, budget - kept_free)
    best = min(allocations(shapes), key=cost)
    to_beat = cost(best)[0] / _GAIN_WORTH_SMALLER_PRODUCTS
    leaner = [each for each in leaner_shapes(memory, shapes[0]) if time.computing_seconds(each) < to_beat]
    return min((each for each in allocations(leaner) if cost(each)[0] < to_beat), key=cost, default=best)


class _Allocator:
    """Spends what a step's buffers and workspace leave of the budget on activations, projections and cached units.

    Their sum changes during the backward pass: it frees activations and projections as it goes, and the gradients of
    cached units take their place. So a plan that keeps all its activations is checked at every stage of that pass.
    """

    def __init__(
        self, memory: TrainingMemory, workload: Workload, layout: StateLayout, budget: int, host_room: int
    ) -> None:
        self._memory, self._workload, self._budget, self._units = memory, workload, budget, memory.units
        self._host_room = host_room
        self._activations = memory.activation_bytes(workload.tokens_per_step)
        self._state = {
            unit: sum(memory.unit_bytes(unit, layout).values()) - memory.gradient_bytes[unit]
            for unit in memory.units.in_order
        }

    def ways_to_fill(self, step: StepPlan) -> Iterator[Allocation]:
        yield self._with_projections(step) or self._spilling(step)
        if keepable := self._keepable_attention(step):
            yield self._spilling(step, keepable)
        if self._workload.gpu_between_steps:
            return
        if allocation := self._spilling_for_the_embedding(step):
            yield allocation
        for spread in (False, True):
            counts = range(1, len(self._state) + 1)
            steps = (replace(step, cached_units=count, spread_cache=spread) for count in counts)
            found = map(self._with_projections, steps)
            # Caching the last units frees the buffers, so a larger cache may fit where a smaller one did not.
            yield from filter(None, itertools.islice(found, self._most_that_could_fit(step, spread)))

    def _most_that_could_fit(self, step: StepPlan, spread: bool) -> int:
        whole = replace(step, cached_units=len(self._state), spread_cache=spread)
        sizes = itertools.accumulate(self._state[unit] for unit in whole.cached(self._units))
        return sum(size <= self._budget for size in sizes)

    def _keepable_attention(self, step: StepPlan) -> int:
        if not step.tile_tokens or not self._memory.trainable:
            return 0
        return sum(self._memory.attention_bytes) * self._workload.tokens_per_step

    def _spilling(self, step: StepPlan, attention: int = 0) -> Allocation:
        """`step` with up to `attention` bytes of attention's results, as far as the two memories have room."""
        needs = self._memory.transient_bytes(step, self._workload) | {"cache": self._cached_bytes(step)}
        spare = max(0, self._budget - sum(needs.values()) - attention // PINNED_A_BYTE_OF_PAGE_TABLE)
        attention = min(attention, max(0, spare + self._host_room - self._activations))
        step = replace(step, activation_bytes=spare, attention_bytes=attention)
        return step, needs | {"activations": min(spare, self._activations + attention)}

    def _spilling_for_the_embedding(self, step: StepPlan) -> Allocation | None:
        """`step` with the root and the embedding cached, in memory that some of the activations would have had."""
        step, needs = self._spilling(replace(step, cached_units=2))
        # Their gradients come last, and take the place of the activations.
        gradients = sum(self._memory.gradient_bytes[unit] for unit in step.cached(self._units))
        fits = sum(needs.values()) <= self._budget and gradients <= needs["activations"]
        spilled = self._activations - needs["activations"]
        return (step, needs) if fits and 0 < spilled <= self._host_room else None

    def _cached_bytes(self, step: StepPlan) -> int:
        return sum(self._state[unit] for unit in step.cached(self._units))

    def _with_projections(self, step: StepPlan) -> Allocation | None:
        """`step` with as many projections as fit, unless it leaves no room for all of the activations."""
        memory, depth = self._memory, len(self._units.layers)
        needs = memory.transient_bytes(step, self._workload)
        layers_left = np.array([depth, *range(depth, 0, -1), 0])  # at the head, each layer, and the embedding
        in_use = needs["buffers"] + self._cached_bytes(step) + self._changing_bytes(step, layers_left)
        if in_use.max() > self._budget:
            return None

        compiled = step.compiled and not step.tile_tokens and not step.expert_group
        layer_bytes = memory.projection_bytes * self._workload.tokens_per_step if compiled else 0
        keeping = 0
        if layer_bytes:
            # At each stage, the layers that the pass has finished have freed their projections.
            affordable = (self._budget - in_use) // layer_bytes + (depth - layers_left)
            keeping = min(int(affordable.min()), depth)
        peak = int((in_use + layer_bytes * np.maximum(layers_left - (depth - keeping), 0)).max())
        attention = min(self._keepable_attention(step), self._budget - peak)
        needs |= {"activations": self._activations + attention, "projections": keeping * layer_bytes}
        room = self._budget - int(in_use[:2].max()) + self._activations
        step = replace(
            step, layers_keeping_projections=keeping, activation_bytes=room, attention_bytes=attention
        )
        return step, needs | {"cache": max(0, peak + attention - sum(needs.values()))}

    def _changing_bytes(self, step: StepPlan, layers_left: np.ndarray) -> np.ndarray:
        """The workspace, activations and cached gradients at each stage of the backward pass."""
        units, memory, cached = self._units, self._memory, set(step.cached(self._units))
        depth, work = len(units.layers), memory.workspace(step, self._workload)
        finished = [None if units.head is units.embedding else units.head, *reversed(units.layers)]
        gradients = np.cumsum(
            [0, *(memory.gradient_bytes[unit] if unit in cached else 0 for unit in finished)]
        )
        activations = self._activations // (depth + 1) * (layers_left + 1)
        return np.array([max(work), *[work.layer] * depth, work.embedding]) + activations + gradients
