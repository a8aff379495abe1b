"""The plan that a running job follows. The user is told of it at the start, and whenever it changes."""

import dataclasses
from typing import Any

from megatune_engine.planning.job import PreparedJob
from megatune_engine.planning.plan import Plan
from megatune_engine.reports import Message, Planned, Reporter
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.machine import Machine
from megatune_engine.system.wording import duration, gigabytes
from megatune_engine.training.advice import plan_or_advise
from megatune_engine.training.sizing import Sizing


class CurrentPlan:
    """`shrink` and `without_compiler` are the engine's callbacks of the same names."""

    def __init__(self, job: PreparedJob, sizing: Sizing, machine: Machine, report: Reporter) -> None:
        self._job, self._report = job, report
        self._planner, self.plan = plan_or_advise(sizing, machine)
        self._announce()
        for warning in self._planner.warnings(self.plan):
            report(Message(warning, "warn"))

    def shrink(self, _: StepPlan) -> StepPlan:
        self.plan = self._planner.shrink(self.plan)
        self._report(Message("The GPU ran out of memory. The step is repeated under a smaller plan.", "warn"))
        self._announce()
        return self.plan.step

    def without_compiler(self, _: StepPlan) -> StepPlan:
        self.plan = self._planner.without_compiler(self.plan)
        self._announce()
        return self.plan.step

    def _announce(self) -> None:
        job, plan, memory = self._job, self.plan, self._planner.describe(self.plan)
        resolved = dataclasses.replace(job.hyperparameters, optimizer_state=plan.layout)
        self._report(Planned(resolved.as_hyperparameters(), resolved.max_steps, job.files.revision, memory))
        choices = ", ".join(_choices_in_words(plan, memory))
        text = f"Training {resolved.max_steps:,} steps on {memory['device']}: {choices}."
        estimate = duration(self._planner.time(plan).total_seconds)
        self._report(Message(f"{text} All of them should take about {estimate}.", data=memory))


def _choices_in_words(plan: Plan, memory: dict[str, Any]) -> list[str]:
    choices = [
        f"{plan.layout} optimizer state {'on disk' if plan.state_on_disk else 'in RAM'}",
        f"micro-batches of {plan.step.micro_batch_tokens:,} tokens",
        f"{gigabytes(memory['host_bytes'])} of host memory",
    ]
    if memory["packed_as"]:
        choices.append(f"frozen weights packed as {memory['packed_as']}")
    if plan.step.expert_group:
        choices.append(f"experts in groups of {plan.step.expert_group}")
    if plan.gpu:
        spilled = gigabytes(plan.host["activations"]) + " of" if "activations" in plan.host else "no"
        choices += [
            f"{gigabytes(memory['gpu_bytes'])} of GPU memory",
            f"{plan.step.cached_units} units cached there",
            f"{spilled} activations spilled",
        ]
    return choices
