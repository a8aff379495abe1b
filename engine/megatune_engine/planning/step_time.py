"""How long a step takes under a plan. It is for comparing plans, so it leaves out what they all share."""

import numpy as np

from megatune_engine.planning.training_memory import TrainingMemory
from megatune_engine.planning.workload import Workload
from megatune_engine.streaming.plan import StepPlan

# All a second, for a fast GPU beside a slow host. On any other machine the plan errs towards more cache.
_GPU_FLOPS, _BUS_BYTES = 6.5e14, 4e10
_UPDATES_A_CORE, _MOST_HOST_UPDATES = 1.7e8, 2.7e9
_UPDATES_THROUGH_THE_GPU, _MOST_UPDATES = 1.5e9, 3.6e9  # the host's memory limits the two together
# A layer's backward pass, and the projections that it recomputes, in forward passes.
_BACKWARD, _PROJECTIONS = 2.1, 0.65


class StepTime:
    def __init__(self, memory: TrainingMemory, workload: Workload, cores: int) -> None:
        self._units, self._cores = memory.units, cores
        self._overlaps = not workload.gpu_between_steps  # or else the update ends before anything goes on
        self._layer = 2 * memory.layer.active_parameters * workload.tokens_per_step / _GPU_FLOPS
        order, layers = self._units.in_order, set(self._units.layers)
        self._is_layer = np.array([unit in layers for unit in order])
        self._transfers = np.array([unit.bytes for unit in order]) / _BUS_BYTES
        self._updates = np.array([unit.trained_size for unit in order])

    def seconds(self, plan: StepPlan) -> float:
        cached = set(plan.cached(self._units))
        streamed = np.array([unit not in cached for unit in self._units.in_order])
        updates = self._updates * streamed / self._updates_a_second(plan)
        transfers = self._transfers * streamed
        return float(self._forward(updates, transfers) + self._backward(plan, transfers))

    def _forward(self, updates: np.ndarray, transfers: np.ndarray) -> float:
        """A unit is updated, travels and runs. The pass ends when the latest unit and all after it have run."""
        if not self._overlaps:
            return updates.sum() + max(transfers.sum(), self._layer * self._is_layer.sum())
        arrivals = np.maximum(updates, transfers).cumsum() + np.minimum(updates, transfers)
        still_to_run = self._layer * self._is_layer[::-1].cumsum()[::-1]
        return (arrivals + still_to_run).max()

    def _backward(self, plan: StepPlan, transfers: np.ndarray) -> float:
        """A streamed unit travels while the layers since the last streamed one run."""
        depth = len(self._units.layers)
        running = self._layer * (_BACKWARD + _PROJECTIONS * (1 - plan.layers_keeping_projections / depth))
        (streamed,) = transfers.nonzero()
        gaps = np.diff(streamed, append=len(transfers))
        return running * depth + np.maximum(transfers[streamed] - running * gaps, 0).sum()

    def _updates_a_second(self, plan: StepPlan) -> float:
        on_host = min(_UPDATES_A_CORE * self._cores, _MOST_HOST_UPDATES)
        return min(on_host + _UPDATES_THROUGH_THE_GPU, _MOST_UPDATES) if plan.update_window else on_host
