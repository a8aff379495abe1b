"""What DPO and reward modelling share: a reward for each reply, and the Bradley-Terry loss on each pair.

`rewards` has a row for each pair: the chosen reply's, then the rejected one's.
"""

import torch.nn.functional as F
from torch import Tensor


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
