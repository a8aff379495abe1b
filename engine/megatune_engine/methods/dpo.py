"""Direct preference optimization: a reply's reward is beta times its log-probability's rise since the start."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from megatune_engine.catalog import MethodDescription, Setting
from megatune_engine.data.examples import Example, Row
from megatune_engine.methods.base import Algorithm, TrainingBatch
from megatune_engine.methods.preference import BradleyTerry, validation_curves
from megatune_engine.methods.replies import report_sample_replies
from megatune_engine.planning.workload import PlanningInputs, Workload
from megatune_engine.reports import Message
from megatune_engine.rules import POSITIVE

DESCRIPTION = MethodDescription(
    title="DPO",
    summary="Prefer each pair's chosen reply to its rejected one.",
    data="pairs",
    hyperparameters={"beta": Setting(0.1, POSITIVE)},
    learning_rate=1e-6,
)
_REFERENCE = "reference_log_probs.safetensors"


class DPO(Algorithm):
    """The reference is two numbers for each pair, found before the first update and kept with every checkpoint."""

    def setup(self) -> None:
        if _REFERENCE not in self.attachments:
            self.report(Message("Scoring the pairs under the starting model, which is the reference."))
            self.attachments[_REFERENCE] = self.job.scratch / _REFERENCE
            save_file(self._score_reference(), self.attachments[_REFERENCE])
        saved = load_file(self.attachments[_REFERENCE])
        self._reference = {name: sums.clone() for name, sums in saved.items()}

    @classmethod
    def adjust_workload(cls, workload: Workload, inputs: PlanningInputs) -> Workload:
        first_epoch = workload.typical_tokens * workload.steps // inputs.hyperparameters.n_epochs
        return dataclasses.replace(workload, scored_tokens=workload.scored_tokens + first_epoch)

    def make_batch(self, step: int, examples: Sequence[int]) -> TrainingBatch:
        rows = self.rows_of(examples)
        objective = dpo_objective(rows, self._reference["training"][list(examples)], self.own["beta"])
        return TrainingBatch(rows, objective, objective.metrics)

    def validate(self, step: int) -> dict[str, float]:
        assert self.job.validation is not None
        rise = self._score_pairs(self.job.validation) - self._reference["validation"]
        return validation_curves(self.own["beta"] * rise)

    def record_samples(self, step: int) -> None:
        report_sample_replies(self.job, self.engine, step, self.report)

    def _score_reference(self) -> dict[str, Tensor]:
        training, settings, order = self.job.training, self.job.hyperparameters, self.job.examples_at
        # A job that ends within its first epoch never reads the other pairs.
        steps = min(settings.max_steps, math.ceil(len(training) / settings.batch_size))
        first, rest = order(1), [index for step in range(2, steps + 1) for index in order(step)]
        sums = torch.full((len(training), 2), torch.nan, dtype=torch.float64)
        # Batched just as the first step will batch them, these round alike, and its loss is ln 2 even in bf16.
        rows = self.rows_of(first)
        sums[first] = pair_sums(self.engine.score(rows), rows)
        if rest:
            sums[rest] = self._score_pairs(training[index] for index in rest)
        validation = {"validation": self._score_pairs(self.job.validation)} if self.job.validation else {}
        return {"training": sums} | validation

    def _score_pairs(self, examples: Iterable[Example]) -> Tensor:
        return torch.cat([pair_sums(scores, rows) for rows, scores in self.score_in_passes(examples)])


def dpo_objective(rows: Sequence[Row], reference: Tensor, beta: float) -> BradleyTerry:
    return BradleyTerry(lambda scores: beta * (pair_sums(scores, rows) - reference))


def pair_sums(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    """Each reply's log-probability, shaped (pairs, 2). In fp64, as a margin is a small difference of large sums."""
    replies = scores.double().split([int(row.trained.sum()) for row in rows])
    return torch.stack([reply.sum() for reply in replies]).view(-1, 2)
