"""Distillation: move the student's distribution at each trained token towards a teacher's."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatune_engine.catalog import MethodDescription, Setting
from megatune_engine.methods.base import Algorithm, TrainingBatch, passes
from megatune_engine.methods.reference import first_epoch_tokens
from megatune_engine.methods.replies import report_sample_replies
from megatune_engine.methods.teacher import Teacher
from megatune_engine.methods.teacher_file import RECORDS, Distributions, TeacherFile, record_type
from megatune_engine.planning.job import PreparedJob
from megatune_engine.planning.workload import PlanningInputs, Workload
from megatune_engine.reports import Reporter
from megatune_engine.rules import NOT_NEGATIVE, POSITIVE, between
from megatune_engine.streaming.objectives import Shortlist, ShortlistObjective
from megatune_engine.system.machine import Machine

DESCRIPTION = MethodDescription(
    title="Distillation",
    summary="Imitate a teacher's probabilities on the replies in the data.",
    data="demonstrations",
    takes_teacher=True,
    hyperparameters={
        "top_k": Setting(32, between(1, 1024)),
        "temperature": Setting(1.0, POSITIVE),
        "sft_weight": Setting(0.0, NOT_NEGATIVE),
    },
    learning_rate=1e-5,
    max_epochs=3,
    max_router_loss_weight=0.02,
)


class TopKDivergence(ShortlistObjective):
    """The mean KL divergence from the teacher, over its likeliest tokens and one bucket of all the others.

    Softening divides the gradient by the temperature twice, so the loss is multiplied by its square.
    """

    def __init__(
        self, teacher: Distributions, device: torch.device, *, temperature: float, sft_weight: float
    ) -> None:
        self.shortlist = Shortlist(teacher.tokens.to(device), temperature)
        self._teacher, self._sft_weight = teacher.log_probs.to(device), sft_weight
        self.divergences = torch.empty(len(teacher.tokens), device=device)

    def token_losses(self, scores: Tensor, log_probs: Tensor, index: Tensor) -> Tensor:
        teacher = self._teacher[index]
        # A model may rule a token out altogether, and zero times infinity is not a number.
        divergences = (teacher.exp() * (teacher - log_probs).masked_fill(teacher.isinf(), 0)).sum(-1)
        self.divergences[index] = divergences.detach()
        losses = self.shortlist.temperature**2 * divergences
        if self._sft_weight:
            losses = losses - self._sft_weight * scores
        return losses / len(self._teacher)

    def metrics(self, scores: Tensor) -> dict[str, float]:
        return {"train_teacher_kl": self.divergences.mean().item(), "train_sft_loss": -scores.mean().item()}


class Distillation(Algorithm):
    """The teacher's distributions are found before the student loads, and kept with every checkpoint."""

    @classmethod
    def check(cls, job: PreparedJob) -> None:
        Teacher(job).check()

    @classmethod
    def adjust_workload(cls, workload: Workload, inputs: PlanningInputs) -> Workload:
        bytes_per_token = workload.trained_share * record_type(inputs.hyperparameters.own["top_k"]).itemsize
        # A step also holds the student's log-probabilities, which are half a record.
        in_a_step = {"teacher's tokens": round(1.5 * bytes_per_token * workload.tokens_per_step)}
        records = round(bytes_per_token * first_epoch_tokens(workload, inputs))
        return dataclasses.replace(workload, step_extras=in_a_step, attachment_bytes=records)

    @classmethod
    def plan_precomputing(cls, job: PreparedJob, machine: Machine) -> float:
        return Teacher(job).seconds_on(machine)

    @classmethod
    def precompute(
        cls, job: PreparedJob, machine: Machine, device: str, report: Reporter, attachments: dict[str, Path]
    ) -> None:
        if RECORDS not in attachments:
            attachments |= Teacher(job).score(machine, device, report)

    def setup(self) -> None:
        self._teacher = TeacherFile(self.attachments, self.own["top_k"])

    def make_batch(self, step: int, examples: Sequence[int]) -> TrainingBatch:
        rows = self.rows_of(examples)
        objective = self._objective(self._teacher.read(rows))
        return TrainingBatch(rows, objective, objective.metrics)

    def validate(self, step: int) -> dict[str, float]:
        assert self.job.validation is not None
        sums, count, device = torch.zeros(4, dtype=torch.float64), 0, self.engine.device
        for rows in passes(self.job.validation):
            objective = self._objective(self._teacher.read(rows))
            found = self.engine.predict(rows, shortlist=objective.shortlist)
            index = torch.arange(len(found.scores), device=device)
            losses = objective.token_losses(found.scores.to(device), found.listed_log_probs.to(device), index)
            columns = (losses * len(index), objective.divergences, -found.scores, found.is_top)
            sums += torch.stack([column.cpu().double().sum() for column in columns])
            count += len(index)
        names = ("valid_loss", "valid_teacher_kl", "valid_sft_loss", "valid_mean_token_accuracy")
        return dict(zip(names, (sums / count).tolist(), strict=True))

    def record_samples(self, step: int) -> None:
        report_sample_replies(self.job, self.engine, step, self.report)

    def _objective(self, teacher: Distributions) -> TopKDivergence:
        temperature, sft_weight = self.own["temperature"], self.own["sft_weight"]
        return TopKDivergence(teacher, self.engine.device, temperature=temperature, sft_weight=sft_weight)
