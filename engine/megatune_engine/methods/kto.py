"""Kahneman-Tversky optimization: push each reply's reward above a reference point if it is good, and below if not.

The reference point estimates the KL divergence from the starting model, on prompts that are given other rows' replies.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatune_engine.catalog import MethodDescription, Setting
from megatune_engine.data.examples import Example, Row
from megatune_engine.data.label_balance import balance_warnings
from megatune_engine.data.order import permutation
from megatune_engine.methods.base import Algorithm, TrainingBatch, rows_in
from megatune_engine.methods.reference import (
    first_epoch_tokens,
    kept_reference,
    row_sums,
    score_first_epoch,
    score_rows,
    sums_of,
)
from megatune_engine.methods.replies import report_sample_replies
from megatune_engine.planning.workload import PlanningInputs, Workload
from megatune_engine.reports import Message
from megatune_engine.rules import POSITIVE
from megatune_engine.streaming.objectives import RowObjective
from megatune_engine.system.seeds import derive_seed

DESCRIPTION = MethodDescription(
    title="KTO",
    summary="Learn from single replies, each labelled good or bad.",
    data="labelled",
    hyperparameters={
        "beta": Setting(0.1, POSITIVE),
        "desirable_weight": Setting(1.0, POSITIVE),
        "undesirable_weight": Setting(1.0, POSITIVE),
    },
    learning_rate=1e-6,
)


@dataclass(frozen=True, kw_only=True)
class KTOLoss:
    """Its `log_ratios` are each example's log-probability, less that under the reference."""

    desirable: Tensor  # each example's label
    kl: float  # the reference point
    beta: float
    desirable_weight: float
    undesirable_weight: float

    def __call__(self, log_ratios: Tensor) -> Tensor:
        gains = self.beta * (log_ratios - self.kl)
        if_desirable = self.desirable_weight * torch.sigmoid(-gains)
        if_undesirable = self.undesirable_weight * torch.sigmoid(gains)
        return torch.where(self.desirable, if_desirable, if_undesirable).mean()

    def curves(self, split: str, log_ratios: Tensor) -> dict[str, float]:
        """A label that no example has gets no reward, and then there is no margin."""
        rewards, curves = self.beta * log_ratios, {"kl": self.kl}
        for name, members in (("reward_desirable", self.desirable), ("reward_undesirable", ~self.desirable)):
            if members.any():
                curves[name] = rewards[members].mean().item()
        if self.desirable.any() and not self.desirable.all():
            curves["margin"] = curves["reward_desirable"] - curves["reward_undesirable"]
        return {f"{split}_{name}": value for name, value in curves.items()}


@dataclass(frozen=True)
class KTOObjective(RowObjective):
    examples: Sequence[Example]
    reference: Tensor
    kto_loss: KTOLoss

    def loss(self, scores: Tensor) -> Tensor:
        return self.kto_loss(self._log_ratios(scores))

    def metrics(self, scores: Tensor) -> dict[str, float]:
        return self.kto_loss.curves("train", self._log_ratios(scores))

    def _log_ratios(self, scores: Tensor) -> Tensor:
        return _by_example(row_sums(scores, rows_in(self.examples)), self.examples) - self.reference


class Mismatched:
    """Each example's prompt, with the reply of the example before it in its batch.

    The partners stay the same in every epoch, so that the reference scores them once.
    """

    def __init__(
        self, examples: Sequence[Example], batches: Iterable[Sequence[int]], max_seq_len: int
    ) -> None:
        self._examples, self._max_seq_len = examples, max_seq_len
        self._partners = np.empty(len(examples), np.int64)
        batches = list(batches)
        for number, batch in enumerate(batches):
            # An example that is alone in its batch borrows from the batch before.
            self._partners[batch] = np.roll(batch, 1) if len(batch) > 1 else batches[number - 1][-1]

    def __call__(self, index: int) -> Example:
        own = self._examples[index].rows[0]
        prompt = own.tokens[: own.trained.argmax()]
        return Example(tuple(self._after(prompt, row) for row in self._examples[self._partners[index]].rows))

    def _after(self, prompt: np.ndarray, row: Row) -> Row:
        start = row.trained.argmax()
        tokens = np.concatenate([prompt, row.tokens[start:]])
        trained = np.concatenate([np.zeros(len(prompt), np.bool_), row.trained[start:]])
        return Row(tokens[: self._max_seq_len], trained[: self._max_seq_len])


class KTO(Algorithm):
    """The reference is two numbers for each example: for its own reply, and for the mismatched one."""

    def setup(self) -> None:
        job, settings = self.job, self.job.hyperparameters
        for warning in balance_warnings(job.training.summary, self.own):
            self.report(Message(warning, "warn"))
        steps = range(1, job.steps_per_epoch + 1)
        self._mismatched = Mismatched(job.training, map(job.examples_at, steps), settings.max_seq_len)
        self._reference = kept_reference(self, "rows", self._score_reference)

    @classmethod
    def adjust_workload(cls, workload: Workload, inputs: PlanningInputs) -> Workload:
        # Whatever is scored is scored again with mismatched replies, and so are each step's rows.
        scored = 2 * (workload.scored_tokens + first_epoch_tokens(workload, inputs))
        return dataclasses.replace(workload, scored_tokens=scored, scores_each_step=True)

    def make_batch(self, step: int, examples: Sequence[int]) -> TrainingBatch:
        indices, reference = list(examples), self._reference
        batch = [self.job.training[index] for index in indices]
        mismatched = [self._mismatched(index) for index in indices]
        rows = rows_in(mismatched)
        sums = _by_example(row_sums(self.engine.score(rows), rows), mismatched)
        loss = self._loss(batch, sums - reference["training_mismatched"][indices], len(self.job.training))
        objective = KTOObjective(batch, reference["training"][indices], loss)
        return TrainingBatch(rows_in(batch), objective, objective.metrics)

    def validate(self, step: int) -> dict[str, float]:
        assert self.job.validation is not None
        ratios = {name: sums - self._reference[name] for name, sums in self._score_validation().items()}
        loss = self._loss(self.job.validation, ratios["validation_mismatched"], len(self.job.validation))
        return {"valid_loss": loss(ratios["validation"]).item()} | loss.curves("valid", ratios["validation"])

    def record_samples(self, step: int) -> None:
        report_sample_replies(self.job, self.engine, step, self.report)

    def _loss(self, examples: Iterable[Example], mismatched_log_ratios: Tensor, dataset_size: int) -> KTOLoss:
        # A data set of one example has no other reply to mismatch its prompt with.
        kl = mismatched_log_ratios.mean().clamp(min=0).item() if dataset_size > 1 else 0.0
        return KTOLoss(desirable=torch.tensor([each.desirable for each in examples]), kl=kl, **self.own)

    def _score_reference(self) -> dict[str, Tensor]:
        return {
            "training": self._score_training(self.job.training.__getitem__),
            "training_mismatched": self._score_training(self._mismatched),
            **self._score_validation(),
        }

    def _score_training(self, example_at: Callable[[int], Example]) -> Tensor:
        indices, of_rows = score_first_epoch(self, example_at)
        sums = torch.full((len(self.job.training),), torch.nan, dtype=torch.float64)
        sums[indices] = _by_example(of_rows, map(example_at, indices))
        return sums

    def _score_validation(self) -> dict[str, Tensor]:
        if not (examples := self.job.validation):
            return {}
        # Shuffled, since neighbours in a file often answer the same prompt.
        order = permutation(len(examples), derive_seed(self.job.spec.seed, "mismatch")).tolist()
        mismatched = Mismatched(examples, [order], self.job.hyperparameters.max_seq_len)
        own_sums, mismatched_sums = score_rows(self, examples), score_rows(self, map(mismatched, order))
        return {
            "validation": _by_example(own_sums, examples),
            "validation_mismatched": _by_example(mismatched_sums, map(mismatched, order)),
        }


def _by_example(of_rows: Tensor, examples: Iterable[Example]) -> Tensor:
    """Sums each example's rows. It has several where the template rewrites history, or a document is long."""
    return sums_of(of_rows, [len(example.rows) for example in examples])
