"""A grader that asks a model: one trained by a `reward_model` job, or any sequence classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatune_engine.errors import ConfigError
from megatune_engine.graders.base import Attempt, Grade, Grader, GradingError, grade_readable
from megatune_engine.graders.templates import Template, Variable
from megatune_engine.reports import Reporter
from megatune_engine.spec import ModelSource

if TYPE_CHECKING:
    from megatune_engine.graders.classifier import Classifier


class RewardModels:
    """Loads each model when it is first used, and keeps it in host memory."""

    def __init__(
        self, sources: dict[str, ModelSource], device: str, report: Reporter = lambda _: None
    ) -> None:
        self._sources = sources
        self._device = device
        self._report = report
        self._loaded: dict[str, Classifier] = {}

    def __getitem__(self, name: str) -> "Classifier":
        if name not in self._sources:
            raise ConfigError(f"The grader's model {name} was not given a location.", param="grader.model")
        if name not in self._loaded:
            from megatune_engine.graders.classifier import Classifier

            self._loaded[name] = Classifier(self._sources[name], self._device, self._report)
        return self._loaded[name]


@dataclass(frozen=True)
class RewardModel(Grader):
    model: str
    input: Template | None  # without one, the model reads the whole conversation
    label: str | None  # of a classifier with several, whose probability is the reward

    @property
    def variables(self) -> list[Variable]:
        return self.input.variables if self.input else []

    @property
    def model_names(self) -> set[str]:
        return {self.model}

    def prepare(self, models: RewardModels) -> None:
        models[self.model].column_of(self.label)

    def grade(self, attempts: Sequence[Attempt], models: RewardModels) -> list[Grade]:
        classifier = models[self.model]

        def encode(attempt: Attempt) -> list[int]:
            if self.input:
                return classifier.encode_text(self.input.render(attempt))
            messages = attempt.item.get("messages")
            if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
                raise GradingError(
                    "A reward model reads item.messages, a list of messages.", "invalid_variable"
                )
            return classifier.encode_reply(messages, attempt.item.get("tools"), attempt.output_text)

        return grade_readable(
            attempts, encode, lambda rows: list(map(Grade, classifier.score(rows, self.label)))
        )
