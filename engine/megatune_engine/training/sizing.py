"""Describes a job, or a model alone, to the planner."""

import dataclasses
import math

from megatune_engine.methods import algorithm_for
from megatune_engine.planning.job import PreparedJob
from megatune_engine.planning.planner import Planner
from megatune_engine.planning.workload import PlanningInputs, Workload
from megatune_engine.spec import Method
from megatune_engine.system.machine import Machine


def planner_for_job(job: PreparedJob, machine: Machine) -> Planner:
    summary = job.training.summary
    batch_size = min(job.hyperparameters.batch_size, summary.examples)
    # A heavy step, not the heaviest possible: activations past the plan spill, and the rest does not grow.
    heavy = math.ceil(1.1 * summary.tokens / summary.examples * (batch_size - 1)) + summary.longest_example
    tokens = min(heavy, batch_size * summary.longest_example)
    longest_row = max(data.summary.longest_row for data in (job.training, job.validation) if data)
    settings = dataclasses.replace(job.hyperparameters, batch_size=batch_size)
    inputs = PlanningInputs(job.skeleton, settings, job.spec.grader_models.values())
    return planner_for(job.spec.method, inputs, machine, tokens_per_step=tokens, longest_row=longest_row)


def planner_for(
    method: Method, inputs: PlanningInputs, machine: Machine, *, tokens_per_step: int, longest_row: int
) -> Planner:
    settings = inputs.hyperparameters
    workload = Workload(
        tokens_per_step=tokens_per_step,
        longest_row=longest_row,
        steps=settings.max_steps,
        layout=settings.optimizer_state,
        resumable=settings.resumable,
        merge=bool(settings.lora and settings.lora.merge),
    )
    return Planner(inputs.skeleton, algorithm_for(method).adjust_workload(workload, inputs), machine)
