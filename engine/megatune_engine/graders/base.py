"""What every grader does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.grades import Completion, Grade
from megatune_engine.graders.templates import Variable


@dataclass(frozen=True)
class Grader(ABC):
    name: str

    @abstractmethod
    def grade(self, completions: Sequence[Completion], context: GradingContext) -> list[Grade]:
        """One grade for each completion, in order."""

    @property
    @abstractmethod
    def variables(self) -> list[Variable]:
        """The parts of `item` and `sample` that it reads, as far as that is known without running it."""

    def check(self, context: GradingContext) -> None:  # noqa: B027
        """Raise EngineError if one of its models is unsuitable. It loads no weights and calls no server."""

    def prepare(self, context: GradingContext) -> None:  # noqa: B027
        """Load what grading needs, and raise EngineError now if no reply could ever be graded."""

    @property
    def classifier_names(self) -> set[str]:
        """The `model` of each `reward_model` grader in it."""
        return set()

    @property
    def judge_names(self) -> set[str]:
        """The `model` of each `score_model` and `label_model` grader in it."""
        return set()

    @property
    def item_fields(self) -> set[str]:
        return {variable.field for variable in self.variables if variable.namespace == "item"}

    @property
    def sample_fields(self) -> set[str]:
        return {variable.field for variable in self.variables if variable.namespace == "sample"}

    def check_item(self, item: dict[str, Any]) -> None:
        """Raise GradingError if `item` lacks something that grading will read, however deeply nested."""
        for variable in self.variables:
            if variable.namespace == "item":
                variable.read(Completion.of_text(item, ""))
