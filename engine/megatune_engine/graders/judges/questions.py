"""What a judge is asked for, a label or a score, and the reward that its answer gives."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from megatune_engine.generation.parsing import parse_json
from megatune_engine.graders.grades import Grade

_MOST_WHOLE_STEPS = 100


class Question(ABC):
    @property
    @abstractmethod
    def wanted(self) -> str:
        """Describes a valid answer for the judge's prompt, as in "a number from 1 to 5"."""

    @property
    @abstractmethod
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of a valid answer."""

    @abstractmethod
    def grade_answer(self, answer: Any) -> Grade | None:
        """The grade for an answer that a judge on a server wrote. None if the answer is not valid."""

    @property
    def offered(self) -> str:
        """As `wanted`, for a local judge, which can give only the answers in `spellings`."""
        return self.wanted

    @property
    @abstractmethod
    def spellings(self) -> dict[str, str]:
        """Each text that a local judge may answer with, and the answer that it stands for, as in {"Good": "good"}."""

    @abstractmethod
    def grade_probabilities(self, probabilities: Mapping[str, float]) -> Grade:
        """The grade, given the probability of each answer in `spellings`."""


@dataclass(frozen=True)
class Labels(Question):
    labels: tuple[str, ...]
    passing: frozenset[str]

    @property
    def wanted(self) -> str:
        quoted = [json.dumps(label, ensure_ascii=False) for label in self.labels]
        return f"one of the labels {', '.join(quoted)}"

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "string", "enum": list(self.labels)}

    def grade_answer(self, answer: Any) -> Grade | None:
        text = answer.strip() if isinstance(answer, str) else json.dumps(answer)
        label = self.spellings.get(text)
        return None if label is None else self.grade_probabilities({label: 1.0})

    @cached_property
    def spellings(self) -> dict[str, str]:
        """A model tends to begin its reply with a capital, however the label is written."""
        capitalized = {label[0].upper() + label[1:]: label for label in self.labels}
        return capitalized | {label: label for label in self.labels}

    def grade_probabilities(self, probabilities: Mapping[str, float]) -> Grade:
        scores = {label: probabilities.get(label, 0.0) for label in self.labels}
        return Grade(float(max(scores, key=scores.__getitem__) in self.passing), scores=scores)


@dataclass(frozen=True)
class Scale(Question):
    low: float
    high: float

    @property
    def wanted(self) -> str:
        return f"a number from {_plain(_decimal(self.low))} to {_plain(_decimal(self.high))}"

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "number"}

    def grade_answer(self, answer: Any) -> Grade | None:
        number = parse_json(answer) if isinstance(answer, str) else answer
        if type(number) not in (int, float) or number in (math.inf, -math.inf):
            return None
        return Grade(float(min(max(number, self.low), self.high)))

    @property
    def offered(self) -> str:
        return f"{self.wanted}, in steps of {_plain(self._step)}"

    @cached_property
    def spellings(self) -> dict[str, str]:
        """Both `1` and `1.0`, where the step has decimals."""
        low, high, step = _decimal(self.low), _decimal(self.high), self._step
        counts = range(math.ceil(low / step), math.floor(high / step) + 1)
        values = [low, *(count * step for count in counts), high]
        return {text: _plain(value) for value in values for text in (_plain(value), f"{value:f}")}

    def grade_probabilities(self, probabilities: Mapping[str, float]) -> Grade:
        mean = math.fsum(float(answer) * probability for answer, probability in probabilities.items())
        return Grade(min(max(mean, self.low), self.high))

    @property
    def _step(self) -> Decimal:
        """1 on a scale such as 1 to 5. On any other, the power of ten that gives from 10 to 99 steps."""
        span = _decimal(self.high) - _decimal(self.low)
        if self.low % 1 == self.high % 1 == 0 and 1 < span <= _MOST_WHOLE_STEPS:
            return Decimal(1)
        return Decimal(1).scaleb(span.adjusted() - 1)


def _decimal(number: float) -> Decimal:
    return Decimal(repr(number + 0.0)).normalize()  # adding 0 turns -0 into 0


def _plain(value: Decimal) -> str:
    return f"{value.normalize():f}"
