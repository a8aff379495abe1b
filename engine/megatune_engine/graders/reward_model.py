"""A grader that asks a model: one trained by a `reward_model` job, or any sequence classifier."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megatune_engine.graders.base import Grader
from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.grades import Completion, Grade, GradingError, grade_readable
from megatune_engine.graders.templates import TextTemplate, Variable


@dataclass(frozen=True)
class RewardModel(Grader):
    model: str
    input: TextTemplate | None  # without one, the model reads the whole conversation
    label: str | None  # of a classifier with several, whose probability is the reward

    @property
    def variables(self) -> list[Variable]:
        return self.input.variables if self.input else [Variable("sample", ("output_text",))]

    @property
    def classifier_names(self) -> set[str]:
        return {self.model}

    def check(self, context: GradingContext) -> None:
        from megatune_engine.graders.classifier import label_column, locate_classifier

        label_column(locate_classifier(context.source(self.model)), self.label)

    def prepare(self, context: GradingContext) -> None:
        context.classifier(self.model)

    def grade(self, completions: Sequence[Completion], context: GradingContext) -> list[Grade]:
        classifier = context.classifier(self.model)

        def encode(completion: Completion) -> list[int]:
            if self.input:
                return classifier.encode_text(self.input.render(completion))
            messages = completion.item.get("messages")
            if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
                raise GradingError(
                    "A reward model reads item.messages, a list of messages.", "invalid_variable"
                )
            completion.require_answer()
            tools = completion.item.get("tools")
            return classifier.encode_exchange(messages, tools, completion.sample["messages"])

        def grade_rows(rows: list[list[int]]) -> list[Grade]:
            return [self._as_grade(score) for score in classifier.score(rows, self.label)]

        return grade_readable(completions, encode, grade_rows)

    def _as_grade(self, score: float) -> Grade:
        if math.isfinite(score):
            return Grade(score)
        return GradingError(f"The score of the reward model {self.model} is not finite.", "other").as_grade()
