"""How long a step takes under a plan: the device's work, and the waits for weights and for their update."""

import numpy as np

from megatune_engine.planning.layer_time import UnitTimes, unit_times
from megatune_engine.planning.training_memory import TrainingMemory
from megatune_engine.planning.workload import Workload
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.rates import Rates

# Plans are compared as on a fast GPU beside a slow bus, so that noise in a measurement never changes a plan. On any
# other machine the plan errs towards more cache.
_FOR_COMPARING = Rates(flops=7.8e14, memory_bytes=4.2e12, bus_bytes=4e10)
# Parameters updated per second.
_UPDATES_A_CORE, _MOST_HOST_UPDATES = 1.7e8, 2.7e9
_UPDATES_THROUGH_THE_GPU, _MOST_UPDATES = 1.5e9, 3.9e9  # the host's memory limits the two together
_UPDATES_ON_DISK = 6e7  # on an NVMe disk that reads 1.5 GB and writes 1
_ONE_OF_TWO_PASSES = 0.75  # of the time of a whole update, for one that writes only weights, or only moments
_BYTES_AN_UPDATE = 26  # read and written for each parameter


class StepTime:
    def __init__(
        self,
        memory: TrainingMemory,
        workload: Workload,
        cores: int,
        rates: Rates = _FOR_COMPARING,
        *,
        on_disk: bool = False,
    ) -> None:
        self._memory, self._workload, self._rates, self._units = memory, workload, rates, memory.units
        self._host_updates = min(_UPDATES_A_CORE * cores, _UPDATES_ON_DISK if on_disk else _MOST_HOST_UPDATES)
        self._overlaps = not workload.gpu_between_steps  # or else all weights are needed at once
        order, layers = self._units.in_order, set(self._units.layers)
        self._is_layer = np.array([unit in layers for unit in order])
        self._bytes = np.array([unit.bytes for unit in order])
        self._expert_bytes = self._bytes - [unit.without_experts.bytes for unit in order]
        self._updates = np.array([unit.trained_size for unit in order])
        self._times: dict[tuple, UnitTimes] = {}

    def seconds(self, plan: StepPlan) -> float:
        streamed, times = self._streamed(plan), self._unit_times(plan)
        updates = self._updates * streamed / self._updates_a_second(plan)
        updates[np.flatnonzero(updates)[: plan.deferred_units]] *= _ONE_OF_TWO_PASSES
        on_device = (self._updates * ~streamed).sum() * _BYTES_AN_UPDATE / self._rates.memory_bytes
        transfers = self._transfers(plan)
        return float(
            self._forward(plan, updates, transfers) + times.head + self._backward(plan, transfers) + on_device
        )

    def scoring_seconds(self, plan: StepPlan) -> float:
        """Of the forward pass alone."""
        times = self._unit_times(plan)
        return float(max(times.forward.sum(), self._transfers(plan).sum()) + times.head / 2)

    def computing_seconds(self, plan: StepPlan) -> float:
        """What the step would take if it never waited."""
        times = self._unit_times(plan)
        return float(times.forward.sum() + times.head + self._layers_backward(plan).sum())

    def most_units_to_defer(self, plan: StepPlan) -> int:
        """How many units can have their Adam moments written during the next backward pass, without delaying it.

        The host writes them last unit first, and each must be done before the unit's next gradient arrives.
        """
        updated = np.flatnonzero(self._updates * self._streamed(plan))
        seconds = self._updates[updated] * _ONE_OF_TWO_PASSES / self._host_updates
        deadlines = _from_each_on(self._layers_backward(plan))[updated]
        if not self._overlaps:
            # The weights were written before the forward pass, so the host is idle during that too.
            deadlines += self._unit_times(plan).forward.sum() + self._unit_times(plan).head
        total = seconds.cumsum()
        # Earlier units are written later, so their time does not count against a unit's deadline.
        earlier = total - seconds
        return int((total <= np.minimum.accumulate(deadlines + earlier)).sum())

    def _unit_times(self, plan: StepPlan) -> UnitTimes:
        key = (
            plan.micro_batch_tokens,
            plan.head_chunk_tokens,
            plan.compiled,
            plan.tile_tokens,
            plan.expert_group,
            plan.routed_tokens,
        )
        if key not in self._times:
            self._times[key] = unit_times(self._memory, self._workload, plan, self._rates)
        return self._times[key]

    def _streamed(self, plan: StepPlan) -> np.ndarray:
        cached = set(plan.cached(self._units))
        return np.array([unit not in cached for unit in self._units.in_order])

    def _transfers(self, plan: StepPlan) -> np.ndarray:
        again = plan.expert_trips(self._workload.tokens_per_step) - 1
        return (self._bytes + again * self._expert_bytes) * self._streamed(plan) / self._rates.bus_bytes

    def _forward(self, plan: StepPlan, updates: np.ndarray, transfers: np.ndarray) -> float:
        """A unit is updated, travels and runs. The pass ends when the latest unit and all after it have run."""
        running = self._unit_times(plan).forward
        if plan.expert_group:  # only the first groups travel while the layer routes its tokens
            running = np.where(self._expert_bytes, np.maximum(running, transfers + 0.4 * running), running)
            transfers = transfers * (1 - self._expert_bytes / np.maximum(self._bytes, 1))
        if not self._overlaps:
            return updates.sum() + max(transfers.sum(), running.sum())
        arrivals = np.maximum(updates, transfers).cumsum() + np.minimum(updates, transfers)
        return (arrivals + _from_each_on(running)).max()

    def _backward(self, plan: StepPlan, transfers: np.ndarray) -> float:
        """A streamed unit's transfer is hidden behind the layers that have run since the last streamed unit."""
        running = self._layers_backward(plan)
        needed = self._memory.activation_bytes(self._workload.tokens_per_step) + plan.attention_bytes
        spilled = max(0, needed - (needed if plan.activation_bytes is None else plan.activation_bytes))
        # Nothing hides the two trips of attention's results, if they spill.
        running = running + self._each_layer(2 * min(spilled, plan.attention_bytes) / self._rates.bus_bytes)
        transfers = transfers + self._each_layer(spilled / self._rates.bus_bytes)
        if not (streamed := np.flatnonzero(transfers)).size:
            return running.sum()
        hiding = np.add.reduceat(running, streamed) * (0.5 if plan.expert_group else 1)
        hiding[-1] = max(hiding[-1], self._unit_times(plan).head)
        return running.sum() + np.maximum(transfers[streamed] - hiding, 0).sum()

    def _layers_backward(self, plan: StepPlan) -> np.ndarray:
        times = self._unit_times(plan)
        saved = times.recomputing * plan.layers_keeping_projections / len(self._units.layers)
        if plan.attention_bytes:
            everything = sum(self._memory.attention_bytes) * self._workload.tokens_per_step
            saved = saved + times.attending * plan.attention_bytes / everything
        return times.backward - saved

    def _each_layer(self, seconds: float) -> np.ndarray:
        """`seconds`, spread evenly over the layers."""
        return self._is_layer * seconds / self._is_layer.sum()

    def _updates_a_second(self, plan: StepPlan) -> float:
        if not plan.update_window:
            return self._host_updates
        return min(self._host_updates + _UPDATES_THROUGH_THE_GPU, _MOST_UPDATES)


def _from_each_on(seconds: np.ndarray) -> np.ndarray:
    """The sum from each unit to the end of the model."""
    return seconds[::-1].cumsum()[::-1]
