"""The planner: the most exact state layout that fits, and then the fastest use of the GPU."""

import dataclasses
import functools
from typing import Any, get_args

from megatune_engine.checkpoints.saving import checkpoint_bytes
from megatune_engine.errors import CapacityError
from megatune_engine.models.base_precision import packed_as
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.planning.gpu_budget import PINNED_A_BYTE_OF_PAGE_TABLE, allocate_gpu_memory
from megatune_engine.planning.job_time import JobTime
from megatune_engine.planning.plan import Plan, Shortfall, missing_bytes, needs_in_words
from megatune_engine.planning.training_memory import TrainingMemory
from megatune_engine.planning.workload import Workload
from megatune_engine.spec import StateLayout
from megatune_engine.store.disk_state import STAGING_BYTES
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.disk_space import SPARE_BYTES
from megatune_engine.system.machine import Machine
from megatune_engine.system.wording import gigabytes

_GPU_MEMORY = "GPU memory"
_GPU_RESERVE = 0.04  # for library workspaces and the allocator's slack
_PINNED_WITHIN_THE_RESERVE = 64 * 2**30  # the GPU's reserve has room for the page tables of this much
_HOST_RESERVE = 0.1  # a job may use this share of the host to fit, but not merely to run faster
_PROCESS_BYTES = {True: 2 * 2**30, False: 2**28}  # the process's own growth, by whether it has a GPU


class Planner:
    def __init__(self, skeleton: Skeleton, workload: Workload, machine: Machine) -> None:
        self._skeleton, self._workload, self._machine = skeleton, workload, machine
        self._memory = TrainingMemory(skeleton)
        self._on_gpu = machine.has_gpu
        self._gpu_budget = int(machine.gpu_bytes * (1 - _GPU_RESERVE))
        self._checkpoint_bytes = functools.cache(
            functools.partial(checkpoint_bytes, skeleton, merge=workload.merge)
        )

    def plan(self) -> Plan:
        if fitting := self.fitting_plan():
            return fitting
        closest, shortfalls = self.least_needs()
        state = f"{closest.layout} optimizer state{' on disk' if closest.state_on_disk else ''}"
        needs = needs_in_words(shortfalls)
        tokens = self._workload.tokens_per_step
        raise CapacityError(
            f"This job does not fit. With {tokens:,} tokens a step and {state}, it needs {needs}."
        )

    def fitting_plan(self) -> Plan | None:
        """The first that fits. Giving up micro-batch size to spill less is the last resort."""
        choices = [choice for choice in self._state_choices() if self._state_fits(*choice)]
        for limit_spill in (False, True):
            for layout, on_disk in choices:
                plan = self.plan_for(layout, on_disk, limit_spill)
                if not self.shortfalls(plan):
                    return plan
        return None

    def closest_plan(self) -> Plan:
        plans = [
            self.plan_for(layout, on_disk, limit_spill=True) for layout, on_disk in self._state_choices()
        ]
        return min(plans, key=lambda plan: missing_bytes(self.shortfalls(plan)))

    def least_needs(self) -> tuple[Plan, list[Shortfall]]:
        """The plan that comes closest to fitting, and each place that is too small for it."""
        plan = self.closest_plan()
        shortfalls = self.shortfalls(plan)
        if not shortfalls or (gpu := shortfalls[0]).place != _GPU_MEMORY:
            return plan, shortfalls
        # A GPU that is too small spills more, so the host and the disk are judged beside one that is large enough.
        machine = dataclasses.replace(self._machine, gpu_bytes=gpu.needed)
        larger = Planner(self._skeleton, self._workload, machine)
        plan = larger.closest_plan()
        return plan, [gpu, *larger.shortfalls(plan)]

    def shrink(self, plan: Plan) -> Plan:
        """After the GPU has run out of memory under `plan`: a plan for a fifth less."""
        needed = sum(plan.gpu.values())
        self._gpu_budget = int(min(self._gpu_budget, needed) * 0.8)
        smaller = self.plan_for(plan.layout, plan.state_on_disk, limit_spill=True)
        if smaller.step == plan.step or sum(smaller.host.values()) > self._machine.host_bytes:
            raise CapacityError(
                f"The GPU ran out of memory, and no smaller plan is left: its longest row has "
                f"{self._workload.longest_row} tokens. Lower max_seq_len or batch_size, or free the GPU of other work."
            )
        return smaller

    def without_compiler(self, plan: Plan) -> Plan:
        """After compiling has failed. Uncompiled layers need more memory, in this plan and in any later one."""
        self._workload = dataclasses.replace(self._workload, can_compile=False)
        return self.plan_for(plan.layout, plan.state_on_disk, limit_spill=True)

    def time(self, plan: Plan) -> JobTime:
        return JobTime(self._memory, self._workload, self._machine, plan)

    def warnings(self, plan: Plan) -> list[str]:
        found = []
        if self._workload.layout is None and plan.layout != "full":
            found.append(f"Full optimizer state does not fit, so it is kept {plan.layout}.")
        # A job that ends before its second checkpoint, or sends them to another machine, needs no more than one.
        two = sum(plan.disk.values()) + sum(self._checkpoint(plan.layout).values())
        if self._workload.resumable and two > self._machine.disk_bytes:
            found.append(
                f"The disk has room for only one checkpoint: two need {gigabytes(two)}, and "
                f"{gigabytes(self._machine.disk_bytes)} is free. If they are kept on this disk, later ones will be "
                "skipped, and the last will wait for room. Free some, or set resumable to false."
            )
        return found + self.time(plan).warnings()

    def describe(self, plan: Plan) -> dict[str, Any]:
        kept, spilled, time = plan.gpu.get("activations"), plan.host.get("activations"), self.time(plan)
        return {
            "parameters": self._memory.parameters,
            "trainable_parameters": self._memory.trainable,
            "device": self._machine.gpu_name or "cpu",
            "optimizer_state": plan.layout,
            "state_on_disk": plan.state_on_disk,
            "packed_as": packed_as(self._skeleton),
            "tokens_per_step": self._workload.typical_tokens,
            "step_seconds": float(f"{time.step_seconds:.3g}"),
            "timed_as": time.assumed_card,
            "micro_batch_tokens": plan.step.micro_batch_tokens,
            "expert_group": plan.step.expert_group,
            "cached_units": plan.step.cached_units,
            "compiled": plan.step.compiled,
            "activations": "both" if kept and spilled else "gpu" if kept else "host",
            **{place: getattr(plan, place) for place in ("gpu", "host", "disk")},
            **{f"{place}_bytes": sum(getattr(plan, place).values()) for place in ("gpu", "host", "disk")},
        }

    def plan_for(self, layout: StateLayout, on_disk: bool, limit_spill: bool = False) -> Plan:
        """The plan for this choice of state, whether or not it fits.

        `limit_spill` takes a smaller micro-batch if need be, so that no more activations spill than the host can hold.
        """
        memory, workload, machine = self._memory, self._workload, self._machine
        activations = memory.activation_bytes(workload.tokens_per_step)
        host, disk = self._fixed_needs(layout, on_disk)
        if self._on_gpu:
            pinned = host["weights"] + host["gradients"] + activations
            page_tables = max(0, pinned - _PINNED_WITHIN_THE_RESERVE) // PINNED_A_BYTE_OF_PAGE_TABLE
            budget, host_left = self._gpu_budget - page_tables, machine.host_bytes - sum(host.values())
            host_room = max(0, int(machine.host_bytes * (1 - _HOST_RESERVE)) - sum(host.values()))
            if machine.unified_memory:  # the GPU has what the host's arrays leave
                host_room = 0
                budget = min(budget, int(host_left * (1 - _GPU_RESERVE)))
            cannot_spill = max(0, activations - max(0, host_left)) if limit_spill else 0
            step, gpu = allocate_gpu_memory(
                memory,
                workload,
                layout,
                budget,
                machine.cores,
                on_disk=on_disk,
                kept_free=cannot_spill,
                host_room=host_room,
            )
            host["activations"] = activations + step.attention_bytes - gpu["activations"]
            gpu["start-up check"] = max(0, memory.check_bytes(step) - sum(gpu.values()))
            gpu["generation"] = max(0, workload.gpu_between_steps - sum(gpu.values()))
        else:
            # The same on every machine, since a different split would round differently after a resume.
            step, gpu = StepPlan(), {}
            host |= memory.transient_bytes(step, workload) | {"activations": activations}
        gpu, host, disk = ({part: size for part, size in tier.items() if size} for tier in (gpu, host, disk))
        return Plan(layout, on_disk, step, gpu, host, disk)

    def shortfalls(self, plan: Plan) -> list[Shortfall]:
        """Each place that is too small."""
        machine, gpu, host = self._machine, sum(plan.gpu.values()), sum(plan.host.values())
        if machine.unified_memory:
            places = [Shortfall("unified memory", gpu + host, machine.host_bytes)]
        else:
            places = [
                Shortfall(_GPU_MEMORY, gpu, machine.gpu_bytes),
                Shortfall("host memory", host, machine.host_bytes),
            ]
        places.append(Shortfall("disk", sum(plan.disk.values()), machine.disk_bytes))
        return [place for place in places if place.needed > place.free]

    def _state_choices(self) -> list[tuple[StateLayout, bool]]:
        """Each layout, and whether it is on disk. Disk is as exact as RAM but many times slower, so it comes last."""
        layouts = [self._workload.layout] if self._workload.layout else get_args(StateLayout)
        return [(layout, on_disk) for on_disk in (False, True) for layout in layouts]

    def _state_fits(self, layout: StateLayout, on_disk: bool) -> bool:
        """Rules a choice out quickly, since dividing the GPU's memory takes a while."""
        host, disk = (sum(place.values()) for place in self._fixed_needs(layout, on_disk))
        return host <= self._machine.host_bytes and disk <= self._machine.disk_bytes

    def _fixed_needs(self, layout: StateLayout, on_disk: bool) -> tuple[dict[str, int], dict[str, int]]:
        """The host memory and the disk that the job needs, whatever its steps are."""
        workload = self._workload
        host = (
            self._memory.store_bytes(layout)
            | workload.host_extras
            | {"process": _PROCESS_BYTES[self._on_gpu]}
        )
        disk = {"download": workload.download_bytes, "attachments": workload.attachment_bytes}
        disk |= self._checkpoint(layout)
        if on_disk:
            disk["optimizer state"], host["optimizer state"] = host["optimizer state"], STAGING_BYTES
        return host, disk

    def _checkpoint(self, layout: StateLayout) -> dict[str, int]:
        if not self._memory.trainable:
            return {}
        sizes = self._checkpoint_bytes(layout)
        state = sizes.state + self._workload.attachment_bytes if self._workload.resumable else 0
        return {"model": sizes.model, "resumable state": state, "margin": SPARE_BYTES}
