"""What every grader takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

from megatune_engine.generation.parsing import parse_json, parse_tool_calls

Failure = Literal["invalid_variable", "sample_parse", "formula", "python_runtime", "other"]
Input = TypeVar("Input")


class GradingError(Exception):
    """One reply cannot be graded. It earns 0, and the others are graded as usual."""

    def __init__(self, message: str, failure: Failure) -> None:
        super().__init__(message)
        self.failure = failure

    def as_grade(self) -> "Grade":
        return Grade(0.0, error=str(self), failure=self.failure)


@dataclass(frozen=True)
class Grade:
    reward: float
    sub_rewards: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    failure: Failure | None = None  # the kind of `error`


@dataclass(frozen=True)
class Completion:
    """A reply, and the row of the data that it answers."""

    item: dict[str, Any]
    output_text: str

    @cached_property
    def sample(self) -> dict[str, Any]:
        return {
            "output_text": self.output_text,
            "output_json": parse_json(self.output_text),
            "output_tools": parse_tool_calls(self.output_text),
        }


def grade_readable(
    completions: Sequence[Completion],
    read: Callable[[Completion], Input],
    grade: Callable[[list[Input]], list[Grade]],
) -> list[Grade]:
    """Grade in one batch the completions that `read` can read. The others get the error that it raised."""
    unreadable: dict[int, Grade] = {}
    inputs = []
    for index, completion in enumerate(completions):
        try:
            inputs.append(read(completion))
        except GradingError as error:
            unreadable[index] = error.as_grade()
    grades = iter(grade(inputs) if inputs else [])
    return [unreadable.get(index) or next(grades) for index in range(len(completions))]
