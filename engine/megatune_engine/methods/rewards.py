"""From grades to the rewards that a step learns from. A reply never gains by making the grader fail."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from megatune_engine.graders import Grade


def with_ungraded_last(grades: Sequence[Grade]) -> list[Grade]:
    """An ungraded reply earns 0 or the lowest reward among `grades`, whichever is less. Rewards may be negative."""
    lowest = min([0.0, *(grade.reward for grade in grades)])
    return [dataclasses.replace(grade, reward=lowest) if grade.is_ungraded else grade for grade in grades]


def group_rewards(grades: Sequence[Grade], group_size: int) -> Tensor:
    """One row a group. A reply on which the grader failed gets its group's lowest reward, so it is never advantaged.

    A part of a multi grader that failed on the whole group favours no reply, so there the other parts still count.
    """
    groups = [grades[start : start + group_size] for start in range(0, len(grades), group_size)]
    return torch.tensor([_rewards_in(group) for group in groups], dtype=torch.float64)


def _rewards_in(group: Sequence[Grade]) -> list[float]:
    lowest = min(grade.reward for grade in group)
    failed_parts = [set(grade.failed_parts) for grade in group if not grade.is_ungraded]
    failed_on_all = set.intersection(*failed_parts) if failed_parts else set()
    return [
        lowest if grade.is_ungraded or set(grade.failed_parts) > failed_on_all else grade.reward
        for grade in group
    ]
