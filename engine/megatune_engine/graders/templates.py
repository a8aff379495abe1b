"""Text with `{{ item.answer }}` or `{{ sample.output_json.steps[0] }}` in it."""

import json
import re
from dataclasses import dataclass
from typing import Any

from megatune_engine.graders.grades import (
    ANSWER_FIELDS,
    SAMPLE_FIELDS,
    Completion,
    Failure,
    GradingError,
    check_nesting,
)
from megatune_engine.graders.limits import MAX_TEXT_CHARS

# A placeholder holds no braces, so JSON may enclose one: {"answer": {"value": {{ item.value }}}}.
_PLACEHOLDER = re.compile(r"\{\{([^{}]*)\}\}")
_STEP = re.compile(r"""\.([^.\[\]\s]+)|\[(-?[0-9]{1,9})\]|\["([^"]*)"\]|\['([^']*)'\]""")
_VARIABLE = re.compile(rf"(item|sample)((?:{_STEP.pattern})+)")


@dataclass(frozen=True)
class Variable:
    namespace: str
    path: tuple[str | int, ...]

    @classmethod
    def parse(cls, text: str) -> "Variable":
        if not (match := _VARIABLE.fullmatch(text)):
            raise ValueError(
                f"{{{{{text}}}}} should look like {{{{item.answer}}}} or {{{{sample.output_text}}}}"
            )
        steps = _STEP.findall(match[2])
        path = tuple(int(index) if index else name + double + single for name, index, double, single in steps)
        if match[1] == "sample" and path[0] not in SAMPLE_FIELDS:
            raise ValueError(f"sample has {', '.join(SAMPLE_FIELDS)}, and no {path[0]}")
        if isinstance(path[0], int):
            raise ValueError(f"{text} indexes the item, which is an object and not a list")
        return cls(match[1], path)

    @property
    def field(self) -> str:
        return str(self.path[0])

    def read(self, completion: Completion) -> Any:
        value: Any = completion.item if self.namespace == "item" else completion.sample
        if self.namespace == "sample" and self.field in ANSWER_FIELDS:
            completion.require_answer()
        if self.namespace == "sample" and value[self.field] is None:
            raise GradingError(f"The reply is not JSON, so it has no {self}.", "sample_parse")
        for step in self.path:
            if not _holds(value, step):
                failure: Failure = "invalid_variable" if self.namespace == "item" else "sample_parse"
                raise GradingError(f"There is no {self}.", failure)
            value = value[step]
        return value

    def text(self, completion: Completion) -> str:
        """A string as it is, and any other value as JSON."""
        value = self.read(completion)
        if isinstance(value, str):
            return value
        check_nesting(value, str(self))
        return json.dumps(value, ensure_ascii=False)

    def __str__(self) -> str:
        return self.namespace + "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in self.path)


@dataclass(frozen=True)
class TextTemplate:
    parts: tuple[str | Variable, ...]

    @classmethod
    def parse(cls, text: str) -> "TextTemplate":
        """Raises ValueError, which says what is wrong with the text."""
        pieces = _PLACEHOLDER.split(text)  # literal text and variables, in turn
        for literal in pieces[::2]:
            if unclosed := re.search(r"\{\{\s*(item|sample)\b", literal):
                raise ValueError(f"{unclosed[0]} is never closed with }}}}")
        return cls(tuple(Variable.parse(piece.strip()) if i % 2 else piece for i, piece in enumerate(pieces)))

    @staticmethod
    def count_variables(text: str) -> int:
        return len(_PLACEHOLDER.findall(text))

    @property
    def variables(self) -> list[Variable]:
        return [part for part in self.parts if isinstance(part, Variable)]

    def render(self, completion: Completion, length: int = 0) -> str:
        """The length is checked before the text is joined, since many variables can make it huge.

        `length` is how many characters of the limit are already used, as by a judge's earlier messages.
        """
        texts = []
        for part in self.parts:
            texts.append(part.text(completion) if isinstance(part, Variable) else part)
            length += len(texts[-1])
            if length > MAX_TEXT_CHARS:
                place = f"at {{{{{part}}}}}" if isinstance(part, Variable) else "in its own text"
                raise GradingError(
                    f"Filled in, the template passes the limit of {MAX_TEXT_CHARS:,} characters {place}.",
                    "other",
                )
        return "".join(texts)


def _holds(container: Any, step: str | int) -> bool:
    if isinstance(step, int):
        return isinstance(container, list) and -len(container) <= step < len(container)
    return isinstance(container, dict) and step in container
