"""A reward model: a scalar head, whose value at a conversation's last token is the reward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatune_engine.catalog import MethodDescription
from megatune_engine.methods.base import Algorithm, TrainingBatch
from megatune_engine.methods.preference import pair_curves, pair_loss
from megatune_engine.streaming.objectives import RowObjective

DESCRIPTION = MethodDescription(
    title="Reward model",
    summary="Learn to score replies, from chosen and rejected pairs.",
    data="pairs",
    head="scalar",
    learning_rate=5e-6,
)


class BradleyTerry(RowObjective):
    def loss(self, scores: Tensor) -> Tensor:
        return pair_loss(scores.view(-1, 2))

    def metrics(self, scores: Tensor) -> dict[str, float]:
        return pair_curves("train", scores.view(-1, 2))


class RewardModelling(Algorithm):
    def make_batch(self, step: int, examples: Sequence[int]) -> TrainingBatch:
        objective = BradleyTerry()
        return TrainingBatch(self.rows_of(examples), objective, objective.metrics)

    def validate(self, step: int) -> dict[str, float]:
        assert self.job.validation is not None
        passes = self.score_in_passes(self.job.validation)
        rewards = torch.cat([scores for _, scores in passes]).view(-1, 2)
        return {"valid_loss": pair_loss(rewards).item()} | pair_curves("valid", rewards)
