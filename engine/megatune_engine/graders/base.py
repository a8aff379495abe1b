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
        """Everything that it is known to read."""

    def check(self, context: GradingContext) -> None:  # noqa: B027
        """Raise EngineError if its models cannot serve it, as far as that shows without weights or servers."""

    def prepare(self, context: GradingContext) -> None:  # noqa: B027
        """Load what grading needs, and raise EngineError now if no reply could ever be graded."""

    @property
    def classifier_names(self) -> set[str]:
        return set()

    @property
    def judge_names(self) -> set[str]:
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
