"""What every grader takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from megatune_engine.generation.parsing import parse_json, parse_tool_calls
from megatune_engine.graders.context import Context

if TYPE_CHECKING:
    from megatune_engine.graders.templates import Variable

Failure = Literal["invalid_variable", "sample_parse", "formula", "python_runtime", "other"]
Request = TypeVar("Request")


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


@dataclass(frozen=True)
class Grader(ABC):
    name: str

    @abstractmethod
    def grade(self, completions: Sequence[Completion], context: Context) -> list[Grade]:
        """One grade for each completion, in order."""

    @property
    @abstractmethod
    def variables(self) -> list["Variable"]:
        """Everything that it is known to read."""

    def prepare(self, context: Context) -> None:  # noqa: B027
        """Load what grading needs, and raise EngineError now if no reply could ever be graded."""

    @property
    def model_names(self) -> set[str]:
        return set()

    @property
    def item_fields(self) -> set[str]:
        return {variable.field for variable in self.variables if variable.namespace == "item"}

    def check_item(self, item: dict[str, Any]) -> None:
        """Raise GradingError if `item` lacks something that grading will read, however deeply nested."""
        for variable in self.variables:
            if variable.namespace == "item":
                variable.read(Completion(item, ""))


def grade_readable(
    completions: Sequence[Completion],
    read: Callable[[Completion], Request],
    grade: Callable[[list[Request]], list[Grade]],
) -> list[Grade]:
    """Grade in one batch the completions that `read` can read. The others get the error that it raised."""
    unreadable: dict[int, Grade] = {}
    requests = []
    for index, completion in enumerate(completions):
        try:
            requests.append(read(completion))
        except GradingError as error:
            unreadable[index] = error.as_grade()
    grades = iter(grade(requests) if requests else [])
    return [unreadable.get(index) or next(grades) for index in range(len(completions))]
