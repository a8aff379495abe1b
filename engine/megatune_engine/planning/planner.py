"""The planner: the most exact state layout that fits, and then the fastest use of the GPU."""

import dataclasses
from dataclasses import dataclass
from typing import Any, get_args

from megatune_engine.checkpoints.saving import checkpoint_bytes
from megatune_engine.errors import CapacityError
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.planning.gpu_budget import allocate_gpu_memory
from megatune_engine.planning.training_memory import TrainingMemory
from megatune_engine.planning.workload import Workload
from megatune_engine.spec import StateLayout
from megatune_engine.store.disk_state import STAGING_BYTES
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.machine import Machine

_GPU_RESERVE = 0.04  # for library workspaces and the allocator's slack
_PROCESS_BYTES = {True: 2 * 2**30, False: 2**28}  # what it may still grow by: with a GPU, and without


@dataclass(frozen=True)
class Plan:
    layout: StateLayout
    state_on_disk: bool
    step: StepPlan
    gpu: dict[str, int]
    host: dict[str, int]
    disk: dict[str, int]


class Planner:
    def __init__(self, skeleton: Skeleton, workload: Workload, machine: Machine) -> None:
        self._skeleton, self._workload, self._machine = skeleton, workload, machine
        self._memory = TrainingMemory(skeleton)
        self._on_gpu = machine.has_gpu
        self._gpu_budget = int(machine.gpu_bytes * (1 - _GPU_RESERVE))

    def plan(self) -> Plan:
        plans = self._candidates()
        if fitting := next((plan for plan in plans if not self._shortfalls(plan)), None):
            return fitting
        closest = min(plans, key=lambda plan: sum(need - free for _, need, free in self._shortfalls(plan)))
        raise CapacityError(f"This job does not fit. {self._explain(closest)} {self._advise(plans)}")

    def shrink(self, plan: Plan) -> Plan:
        """After the GPU has run out of memory under `plan`, the next that asks for clearly less."""
        needed = sum(plan.gpu.values())
        self._gpu_budget = int(min(self._gpu_budget, needed) * 0.8)
        smaller = self.plan_for(plan.layout, plan.state_on_disk)
        if smaller.step == plan.step or sum(smaller.host.values()) > self._machine.host_bytes:
            raise CapacityError(
                f"The GPU ran out of memory, and no smaller plan is left: its longest row has "
                f"{self._workload.longest_row} tokens. Lower max_seq_len or batch_size, or free the GPU of other work."
            )
        return smaller

    def without_compiler(self, plan: Plan) -> Plan:
        """After compiling has failed. Uncompiled layers need more memory, in this plan and in any later one."""
        self._workload = dataclasses.replace(self._workload, can_compile=False)
        return self.plan_for(plan.layout, plan.state_on_disk)

    def warnings(self, plan: Plan) -> list[str]:
        found = []
        if self._workload.layout is None and plan.layout != "full":
            found.append(f"Full optimizer state does not fit, so it is kept {plan.layout}.")
        # A job that ends before its second checkpoint, or sends them to another machine, needs no more than one.
        two = sum(plan.disk.values()) + sum(self._checkpoints(plan.layout).values())
        if self._workload.resumable and two > self._machine.disk_bytes:
            found.append(
                f"The disk has room for only one checkpoint: two need {gigabytes(two)}, and "
                f"{gigabytes(self._machine.disk_bytes)} is free. If they are kept on this disk, the job will fail at "
                "its second. Free some, or set resumable to false."
            )
        return found

    def describe(self, plan: Plan) -> dict[str, Any]:
        kept, spilled = plan.gpu.get("activations"), plan.host.get("activations")
        return {
            "parameters": self._memory.parameters,
            "trainable_parameters": self._memory.trainable,
            "device": self._machine.gpu_name or "cpu",
            "optimizer_state": plan.layout,
            "state_on_disk": plan.state_on_disk,
            "micro_batch_tokens": plan.step.micro_batch_tokens,
            "cached_units": plan.step.cached_units,
            "compiled": plan.step.compiled,
            "activations": "both" if kept and spilled else "gpu" if kept else "host",
            **{place: getattr(plan, place) for place in ("gpu", "host", "disk")},
            **{f"{place}_bytes": sum(getattr(plan, place).values()) for place in ("gpu", "host", "disk")},
        }

    def _candidates(self) -> list[Plan]:
        """State on disk is as exact as in RAM but many times slower, so every layout in RAM comes first."""
        layouts = [self._workload.layout] if self._workload.layout else get_args(StateLayout)
        return [self.plan_for(layout, on_disk) for on_disk in (False, True) for layout in layouts]

    def plan_for(self, layout: StateLayout, on_disk: bool) -> Plan:
        """Whether or not it fits."""
        memory, workload = self._memory, self._workload
        activations = memory.activation_bytes(workload.tokens_per_step)
        host = memory.store_bytes(layout) | workload.host_extras | {"process": _PROCESS_BYTES[self._on_gpu]}
        disk = self._checkpoints(layout)
        if on_disk:
            disk["optimizer state"], host["optimizer state"] = host["optimizer state"], STAGING_BYTES

        if self._on_gpu:
            step, gpu = allocate_gpu_memory(
                memory, workload, layout, self._gpu_budget, self._machine.cores, on_disk=on_disk
            )
            host["activations"] = activations - gpu["activations"]
        else:
            # The same on every machine, since a different split would round differently after a resume.
            step, gpu = StepPlan(), {}
            host |= memory.transient_bytes(step, workload.longest_row) | {"activations": activations}
        gpu, host, disk = ({part: size for part, size in tier.items() if size} for tier in (gpu, host, disk))
        return Plan(layout, on_disk, step, gpu, host, disk)

    def _checkpoints(self, layout: StateLayout) -> dict[str, int]:
        sizes = checkpoint_bytes(self._skeleton, layout, merge=self._workload.merge)
        return {"model": sizes.model, "resumable state": sizes.state if self._workload.resumable else 0}

    def _shortfalls(self, plan: Plan) -> list[tuple[str, int, int]]:
        """Each place that is too small, with the bytes needed there and the bytes free."""
        machine = self._machine
        gpu = max(sum(plan.gpu.values()), self._memory.self_check_bytes(), self._workload.gpu_between_steps)
        places = (
            ("GPU memory", gpu if self._on_gpu else 0, machine.gpu_bytes),
            ("host memory", sum(plan.host.values()), machine.host_bytes),
            ("disk", sum(plan.disk.values()), machine.disk_bytes),
        )
        return [(place, need, free) for place, need, free in places if need > free]

    def _explain(self, plan: Plan) -> str:
        where = " on disk" if plan.state_on_disk else ""
        needs = "; and ".join(
            f"{gigabytes(need)} of {place}, and {gigabytes(free)} is free"
            for place, need, free in self._shortfalls(plan)
        )
        return f"With {plan.layout} optimizer state{where} it needs {needs}."

    def _advise(self, plans: list[Plan]) -> str:
        """Changes that make it fit, or else the least machine that would do."""
        workload = self._workload
        options = ['optimizer_state "auto"'] if self._fits(layout=None) else []
        if self._fits(resumable=False):
            options.append("resumable false")
        for tokens in (2**power for power in range(20, 7, -1) if 2**power < workload.tokens_per_step):
            if self._fits(tokens_per_step=tokens, longest_row=min(tokens, workload.longest_row)):
                options.append(f"{tokens} tokens a step (batch_size x max_seq_len)")
                break
        frozen = self._memory.store_bytes("full")["weights"] + _PROCESS_BYTES[self._on_gpu]
        if not self._skeleton.lora and frozen < self._machine.host_bytes:
            options.append(f"lora, whose frozen weights take {gigabytes(frozen)} of host memory")
        if options:
            return f"Try {', or '.join(options)}."
        least = plans[-1]
        sizes = (gigabytes(sum(place.values())) for place in (least.host, least.disk))
        return "It needs a larger machine: at the least, {} of host memory and {} of disk.".format(*sizes)

    def _fits(self, **changes: Any) -> bool:
        other = Planner(self._skeleton, dataclasses.replace(self._workload, **changes), self._machine)
        return any(not other._shortfalls(plan) for plan in other._candidates())


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"
