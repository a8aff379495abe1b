"""What the planner decides, and the bytes that this takes in each place."""

from dataclasses import dataclass
from typing import NamedTuple

from megatune_engine.spec import StateLayout
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.wording import gigabytes


@dataclass(frozen=True)
class Plan:
    layout: StateLayout
    state_on_disk: bool
    step: StepPlan
    gpu: dict[str, int]
    host: dict[str, int]
    disk: dict[str, int]


class Shortfall(NamedTuple):
    place: str
    needed: int
    free: int

    def __str__(self) -> str:
        return (
            f"{gigabytes(self.needed, rounded_up=True)} of {self.place}, and {gigabytes(self.free)} is free"
        )


def missing_bytes(shortfalls: list[Shortfall]) -> int:
    return sum(each.needed - each.free for each in shortfalls)


def needs_in_words(shortfalls: list[Shortfall]) -> str:
    return "; and ".join(map(str, shortfalls))
