"""What DPO and reward modelling share: a reward for each reply, and the Bradley-Terry loss on each pair."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from megatune_engine.streaming.objectives import RowObjective


@dataclass(frozen=True)
class BradleyTerry(RowObjective):
    """`rewards` turns a step's scores into one row for each pair: the chosen reply's, then the rejected one's."""

    rewards: Callable[[Tensor], Tensor]

    def loss(self, scores: Tensor) -> Tensor:
        return pair_loss(self.rewards(scores))

    def metrics(self, scores: Tensor) -> dict[str, float]:
        return pair_curves("train", self.rewards(scores))


def pair_loss(rewards: Tensor) -> Tensor:
    return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean()


def pair_curves(split: str, rewards: Tensor) -> dict[str, float]:
    margins = rewards[:, 0] - rewards[:, 1]
    return {
        f"{split}_accuracy": ((margins.sign() + 1) / 2).mean().item(),  # a tie counts as half, like a guess
        f"{split}_margin": margins.mean().item(),
        f"{split}_reward_chosen": rewards[:, 0].mean().item(),
        f"{split}_reward_rejected": rewards[:, 1].mean().item(),
    }


def validation_curves(rewards: Tensor) -> dict[str, float]:
    return {"valid_loss": pair_loss(rewards).item()} | pair_curves("valid", rewards)
