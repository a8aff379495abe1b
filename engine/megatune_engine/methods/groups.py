"""Graded rollouts, in the groups that answer one prompt each, and the curves that describe them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from megatune_engine.graders import Grade
from megatune_engine.methods.grpo import has_spread
from megatune_engine.methods.rewards import group_rewards
from megatune_engine.methods.rollouts import Rollout


class Graded(NamedTuple):
    rollout: Rollout
    grade: Grade


@dataclass(frozen=True)
class Groups:
    """Each tensor has one row a group."""

    members: list[Graded]  # group after group
    size: int
    masks_truncated: bool

    def __len__(self) -> int:
        return len(self.members) // self.size

    def __add__(self, other: Self) -> Self:
        return replace(self, members=self.members + other.members)

    @property
    def rewards(self) -> Tensor:
        return group_rewards([member.grade for member in self.members], self.size)

    @property
    def has_loss(self) -> Tensor:
        """False for a rollout that `mask_truncated` leaves out. Its reward still counts towards its group's mean."""
        is_masked = [self.masks_truncated and member.rollout.is_cut for member in self.members]
        return ~torch.tensor(is_masked).view(-1, self.size)

    def without_flat(self) -> Self:
        """Drops the groups whose rewards are all equal, and those whose rollouts are all masked."""
        is_kept = has_spread(self.rewards) & self.has_loss.any(1)
        return replace(self, members=list(compress(self.members, is_kept.repeat_interleave(self.size))))

    def first(self, count: int) -> Self:
        return replace(self, members=self.members[: count * self.size])

    def curves(self) -> dict[str, float]:
        return {
            "train_reward_std": self.rewards.std(1).mean().item(),
            "train_no_spread_share": 1 - has_spread(self.rewards).double().mean().item(),
        }


def rollout_curves(split: str, graded: Sequence[Graded], *, tools: bool) -> dict[str, float]:
    rollouts, grades = [each.rollout for each in graded], [each.grade for each in graded]
    columns: dict[str, list[float]] = {
        "reward_mean": [grade.reward for grade in grades],
        "reply_tokens": [len(rollout.log_probs) for rollout in rollouts],
        "cut_off_share": [rollout.is_cut for rollout in rollouts],
        "grader_error_share": [grade.error is not None for grade in grades],
    }
    if tools:
        columns["turns"] = [rollout.turns for rollout in rollouts]
        columns["tool_calls"] = [len(rollout.results) for rollout in rollouts]
        columns["tool_error_share"] = [result.failed for each in rollouts for result in each.results] or [0]
    for name in dict.fromkeys(name for grade in grades for name in grade.sub_rewards):
        columns[f"grader_{name}_mean"] = [grade.sub_rewards.get(name, 0) for grade in grades]
    return {f"{split}_{name}": float(np.mean(values)) for name, values in columns.items()}
