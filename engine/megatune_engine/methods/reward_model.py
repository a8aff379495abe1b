"""A reward model: a scalar head, whose value at a conversation's last token is the reward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatune_engine.catalog import MethodDescription
from megatune_engine.methods.base import Algorithm, TrainingBatch
from megatune_engine.methods.preference import BradleyTerry, validation_curves

DESCRIPTION = MethodDescription(
    title="Reward model",
    summary="Learn to score replies, from chosen and rejected pairs.",
    data="pairs",
    head="scalar",
    learning_rate=5e-6,
)


class RewardModelling(Algorithm):
    def make_batch(self, step: int, examples: Sequence[int]) -> TrainingBatch:
        objective = BradleyTerry(in_pairs)
        return TrainingBatch(self.rows_of(examples), objective, objective.metrics)

    def validate(self, step: int) -> dict[str, float]:
        assert self.job.validation is not None
        passes = self.score_in_passes(self.job.validation)
        return validation_curves(in_pairs(torch.cat([scores for _, scores in passes])))


def in_pairs(scores: Tensor) -> Tensor:
    return scores.view(-1, 2)
