"""Direct preference optimization: raise each pair's chosen reply above its rejected one, by one of four losses."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatune_engine.catalog import MethodDescription, Setting
from megatune_engine.data.examples import Row
from megatune_engine.methods.base import Algorithm, TrainingBatch
from megatune_engine.methods.preference import pair_curves, pair_loss
from megatune_engine.methods.reference import (
    first_epoch_tokens,
    kept_reference,
    row_sums,
    score_first_epoch,
    score_rows,
)
from megatune_engine.methods.replies import report_sample_replies
from megatune_engine.planning.workload import PlanningInputs, Workload
from megatune_engine.rules import NOT_NEGATIVE, POSITIVE, one_of
from megatune_engine.streaming.objectives import RowObjective

DESCRIPTION = MethodDescription(
    title="DPO",
    summary="Prefer each pair's chosen reply to its rejected one.",
    data="pairs",
    hyperparameters={
        "beta": Setting(0.1, POSITIVE, default_with={("loss", "simpo"): 2.0}),
        "loss": Setting("sigmoid", one_of("sigmoid", "ipo", "simpo", "orpo")),
        "margin": Setting(1.0, NOT_NEGATIVE.only_with("loss", "simpo")),
        "sft_weight": Setting(0.0, NOT_NEGATIVE),
    },
    learning_rate=1e-6,
)
_WITH_REFERENCE = ("sigmoid", "ipo")
_HIGHEST_LOG_PROB = -1e-6  # of a token. Nearer to 0, an fp32 score is mostly rounding


@dataclass(frozen=True)
class PairLoss:
    """Its tensors have a row for each pair: the chosen reply's value, then the rejected one's."""

    beta: float
    loss: str = "sigmoid"
    margin: float = 0.0
    sft_weight: float = 0.0

    def __call__(self, sums: Tensor, lengths: Tensor, reference: Tensor | None) -> tuple[Tensor, Tensor]:
        """The loss and the rewards, from the replies' log-probabilities and their numbers of tokens."""
        log_ratios = sums if reference is None else sums - reference
        rewards = self.beta * (log_ratios if self.loss == "sigmoid" else log_ratios / lengths)
        margins, sft_weight = rewards[:, 0] - rewards[:, 1], self.sft_weight
        match self.loss:
            case "sigmoid":
                loss = pair_loss(rewards)
            case "ipo":
                loss = ((margins - 0.5) / self.beta).square().mean()
            case "simpo":
                loss = -F.logsigmoid(margins - self.margin).mean()
            case "orpo":
                loss = self.beta * pair_loss(log_odds(sums / lengths))
                sft_weight += 1  # ORPO includes the supervised loss
        if sft_weight:
            loss = loss - sft_weight * sums[:, 0].sum() / lengths[:, 0].sum()
        return loss, rewards


@dataclass(frozen=True)
class DPOObjective(RowObjective):
    rows: Sequence[Row]
    reference: Tensor | None
    pair_loss: PairLoss

    def loss(self, scores: Tensor) -> Tensor:
        return self._loss_and_rewards(scores)[0]

    def metrics(self, scores: Tensor) -> dict[str, float]:
        return pair_curves("train", self._loss_and_rewards(scores)[1])

    def _loss_and_rewards(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        return self.pair_loss(pair_sums(scores, self.rows), _pair_lengths(self.rows), self.reference)


class DPO(Algorithm):
    """The reference, for the losses that have one, is two numbers for each pair."""

    def setup(self) -> None:
        has_reference = self.own["loss"] in _WITH_REFERENCE
        self._reference = kept_reference(self, "pairs", self._score_reference) if has_reference else {}

    @classmethod
    def adjust_workload(cls, workload: Workload, inputs: PlanningInputs) -> Workload:
        if inputs.hyperparameters.own["loss"] not in _WITH_REFERENCE:
            return workload
        scored = workload.scored_tokens + first_epoch_tokens(workload, inputs)
        return dataclasses.replace(workload, scored_tokens=scored)

    def make_batch(self, step: int, examples: Sequence[int]) -> TrainingBatch:
        rows = self.rows_of(examples)
        reference = self._reference["training"][list(examples)] if self._reference else None
        objective = dpo_objective(rows, reference, **self.own)
        return TrainingBatch(rows, objective, objective.metrics)

    def validate(self, step: int) -> dict[str, float]:
        assert self.job.validation is not None
        sums = score_rows(self, self.job.validation).view(-1, 2)
        lengths = _pair_lengths(row for example in self.job.validation for row in example.rows)
        loss, rewards = PairLoss(**self.own)(sums, lengths, self._reference.get("validation"))
        return {"valid_loss": loss.item()} | pair_curves("valid", rewards)

    def record_samples(self, step: int) -> None:
        report_sample_replies(self.job, self.engine, step, self.report)

    def _score_reference(self) -> dict[str, Tensor]:
        training, validation = self.job.training, self.job.validation
        indices, of_rows = score_first_epoch(self, training.__getitem__)
        sums = {"training": torch.full((len(training), 2), torch.nan, dtype=torch.float64)}
        sums["training"][indices] = of_rows.view(-1, 2)
        if validation:
            sums["validation"] = score_rows(self, validation).view(-1, 2)
        return sums


def dpo_objective(
    rows: Sequence[Row], reference: Tensor | None, beta: float, **settings: Any
) -> DPOObjective:
    return DPOObjective(rows, reference, PairLoss(beta, **settings))


def pair_sums(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    """Each reply's log-probability, shaped (pairs, 2)."""
    return row_sums(scores, rows).view(-1, 2)


def log_odds(log_probs: Tensor) -> Tensor:
    """log(p / (1 - p)). A certain reply would have infinite odds, so its value is capped and its gradient is kept."""
    capped = log_probs - (log_probs.detach() - _HIGHEST_LOG_PROB).clamp(min=0)
    return capped - torch.log(-torch.expm1(capped))


def _pair_lengths(rows: Iterable[Row]) -> Tensor:
    return torch.tensor([row.trained_tokens for row in rows]).view(-1, 2)
