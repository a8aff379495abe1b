"""How long a step takes under a plan. It is for comparing plans, so it leaves out what they all share."""

import numpy as np

from megatune_engine.planning.training_memory import TrainingMemory
from megatune_engine.planning.workload import Workload
from megatune_engine.streaming.plan import StepPlan

# All a second, for a fast GPU beside a slow host. On any other machine the plan errs towards more cache.
_GPU_FLOPS, _BUS_BYTES = 6.5e14, 4e10
_UPDATES_A_CORE, _MOST_HOST_UPDATES = 1.7e8, 2.7e9
_UPDATES_THROUGH_THE_GPU, _MOST_UPDATES = 1.5e9, 3.9e9  # the host's memory limits the two together
_ONE_OF_TWO_PASSES = 0.75  # of the time of a whole update, for one that writes only weights, or only moments
# A layer's backward pass, and the projections that it recomputes, in forward passes.
_BACKWARD, _PROJECTIONS = 2.1, 0.65


class StepTime:
    def __init__(self, memory: TrainingMemory, workload: Workload, cores: int) -> None:
        self._units = memory.units
        self._host_updates = min(_UPDATES_A_CORE * cores, _MOST_HOST_UPDATES)
        self._overlaps = not workload.gpu_between_steps  # or else the update ends before anything goes on
        self._layer = 2 * memory.layer.active_parameters * workload.tokens_per_step / _GPU_FLOPS
        order, layers = self._units.in_order, set(self._units.layers)
        self._is_layer = np.array([unit in layers for unit in order])
        self._layers_from = self._is_layer[::-1].cumsum()[::-1]  # each unit, to the end of the model
        self._transfers = np.array([unit.bytes for unit in order]) / _BUS_BYTES
        self._updates = np.array([unit.trained_size for unit in order])

    def seconds(self, plan: StepPlan) -> float:
        streamed = self._streamed(plan)
        updates = self._updates * streamed / self._updates_a_second(plan)
        updates[np.flatnonzero(updates)[: plan.deferred_units]] *= _ONE_OF_TWO_PASSES
        transfers = self._transfers * streamed
        return float(self._forward(updates, transfers) + self._backward(plan, transfers))

    def most_units_to_defer(self, plan: StepPlan) -> int:
        """The host writes their moments last unit first, and each must be done before its next gradient comes."""
        if not self._overlaps:
            return 0
        updated = np.flatnonzero(self._updates * self._streamed(plan))
        seconds = self._updates[updated] * _ONE_OF_TWO_PASSES / self._host_updates
        deadlines = self._layer_backward(plan) * self._layers_from[updated]
        total = seconds.cumsum()
        # Earlier units are written later, so their time does not count against a unit's deadline.
        earlier = total - seconds
        return int((total <= np.minimum.accumulate(deadlines + earlier)).sum())

    def _streamed(self, plan: StepPlan) -> np.ndarray:
        cached = set(plan.cached(self._units))
        return np.array([unit not in cached for unit in self._units.in_order])

    def _forward(self, updates: np.ndarray, transfers: np.ndarray) -> float:
        """A unit is updated, travels and runs. The pass ends when the latest unit and all after it have run."""
        if not self._overlaps:
            return updates.sum() + max(transfers.sum(), self._layer * self._is_layer.sum())
        arrivals = np.maximum(updates, transfers).cumsum() + np.minimum(updates, transfers)
        return (arrivals + self._layer * self._layers_from).max()

    def _backward(self, plan: StepPlan, transfers: np.ndarray) -> float:
        """A streamed unit travels while the layers since the last streamed one run."""
        running = self._layer_backward(plan)
        (streamed,) = transfers.nonzero()
        gaps = np.diff(streamed, append=len(transfers))
        return running * len(self._units.layers) + np.maximum(transfers[streamed] - running * gaps, 0).sum()

    def _layer_backward(self, plan: StepPlan) -> float:
        recomputed = 1 - plan.layers_keeping_projections / len(self._units.layers)
        return self._layer * (_BACKWARD + _PROJECTIONS * recomputed)

    def _updates_a_second(self, plan: StepPlan) -> float:
        if not plan.update_window:
            return self._host_updates
        return min(self._host_updates + _UPDATES_THROUGH_THE_GPU, _MOST_UPDATES)
