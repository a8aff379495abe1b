"""Graders that compare an `input` with a `reference`."""

import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatune_engine.graders.base import Grader
from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.grades import Completion, Grade, GradingError, grade_readable
from megatune_engine.graders.sandbox import call_in_sandbox
from megatune_engine.graders.similarity import METRICS
from megatune_engine.graders.templates import TextTemplate, Variable

OPERATIONS: dict[str, Callable[[str, str], bool]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "like": operator.contains,
    "ilike": lambda text, reference: reference.casefold() in text.casefold(),
}


@dataclass(frozen=True)
class Comparison(Grader):
    input: TextTemplate
    reference: TextTemplate

    @property
    def variables(self) -> list[Variable]:
        return self.input.variables + self.reference.variables

    def grade(self, completions: Sequence[Completion], context: GradingContext) -> list[Grade]:
        def render(completion: Completion) -> tuple[str, str]:
            return self.input.render(completion), self.reference.render(completion)

        return grade_readable(completions, render, lambda pairs: self.compare(pairs, context))

    @abstractmethod
    def compare(self, pairs: list[tuple[str, str]], context: GradingContext) -> list[Grade]:
        """Grade each input against its reference."""


@dataclass(frozen=True)
class StringCheck(Comparison):
    operation: str

    def compare(self, pairs: list[tuple[str, str]], context: GradingContext) -> list[Grade]:
        return [Grade(float(OPERATIONS[self.operation](*pair))) for pair in pairs]


@dataclass(frozen=True)
class TextSimilarity(Comparison):
    metric: str

    def compare(self, pairs: list[tuple[str, str]], context: GradingContext) -> list[Grade]:
        return [self._score(text, reference) for text, reference in pairs]

    def _score(self, text: str, reference: str) -> Grade:
        try:
            return Grade(float(METRICS[self.metric](text, reference)))
        except GradingError as error:
            return error.as_grade()


@dataclass(frozen=True)
class MathAnswer(Comparison):
    def compare(self, pairs: list[tuple[str, str]], context: GradingContext) -> list[Grade]:
        # Sooner or later a model writes 9^{9^{9^9}}, and only killing a process stops SymPy then.
        source = "from megatune_engine.graders.math_answer import grade"
        return call_in_sandbox(source, pairs, context, failure="other")
