"""Supervised fine-tuning: the mean negative log-probability of the trained tokens."""

from collections.abc import Sequence

from torch import Tensor

from megatune_engine.catalog import MethodDescription
from megatune_engine.data.examples import Row
from megatune_engine.methods.base import Algorithm, TrainingBatch, passes
from megatune_engine.methods.replies import report_sample_replies
from megatune_engine.streaming.objectives import TokenObjective

DESCRIPTION = MethodDescription(
    title="Supervised",
    summary="Imitate the replies in the data.",
    data="demonstrations",
    learning_rate=1e-5,
    max_epochs=3,
    dropout=True,
    max_router_loss_weight=0.02,  # Mixtral's. GPT-OSS states 0.9
)


class CrossEntropy(TokenObjective):
    def __init__(self, rows: Sequence[Row]) -> None:
        self._trained_tokens = sum(row.trained_tokens for row in rows)

    def token_losses(self, scores: Tensor, index: Tensor) -> Tensor:
        return -scores / self._trained_tokens


class Supervised(Algorithm):
    def make_batch(self, step: int, examples: Sequence[int]) -> TrainingBatch:
        rows = self.rows_of(examples)
        return TrainingBatch(rows, CrossEntropy(rows))

    def validate(self, step: int) -> dict[str, float]:
        assert self.job.validation is not None
        total, right, count = 0.0, 0, 0
        for found in map(self.engine.predict, passes(self.job.validation)):
            total += found.scores.double().sum().item()
            right += int(found.is_top.sum())
            count += len(found.scores)
        return {"valid_loss": -total / count, "valid_mean_token_accuracy": right / count}

    def record_samples(self, step: int) -> None:
        report_sample_replies(self.job, self.engine, step, self.report)
