"""What every grader takes and gives."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeVar

from megatune_engine.data.json_values import nests_deeper
from megatune_engine.generation.parsing import ParsedReply, parse_json, parse_tool_calls
from megatune_engine.graders.limits import MAX_VALUE_NESTING

Failure = Literal[
    "invalid_variable",
    "sample_parse",
    "formula",
    "python_runtime",
    "model_parse",
    "model_refusal",
    "model_server",
    "other",
]
Usage = dict[str, dict[str, int]]  # for each judge, its counts of tokens under OpenAI's names
Subject = TypeVar("Subject")
Input = TypeVar("Input")

ANSWER_FIELDS = ("output_text", "output_json", "output_tools")
SAMPLE_FIELDS = (*ANSWER_FIELDS, "output_reasoning", "output_raw", "finish_reason", "messages")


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
    failed_parts: Sequence[str] = ()  # of a multi grader, whose other parts still gave the reply its reward
    scores: dict[str, float] = field(default_factory=dict)  # the probability of each of a judge's labels
    usage: Usage = field(default_factory=dict)
    part_errors: dict[Failure, str] = field(default_factory=dict)  # of a multi grader: the first of each kind

    @property
    def is_ungraded(self) -> bool:
        """A multi grader that lost only some of its parts has an error, but did grade the reply."""
        return self.error is not None and not self.failed_parts

    @property
    def errors(self) -> dict[Failure, str]:
        """A message for each kind of failure, including those of a multi grader's parts."""
        return self.part_errors | ({self.failure: self.error} if self.failure and self.error else {})

    def with_usage(self, more: Usage) -> Self:
        """Adds `more` to its counts of tokens."""
        usage = {judge: Counter(counts) for judge, counts in self.usage.items()}
        for judge, counts in more.items():
            usage.setdefault(judge, Counter()).update(counts)
        return replace(self, usage={judge: dict(counts) for judge, counts in usage.items()})


def token_usage(judge: str, prompt: int, completion: int) -> Usage:
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return {judge: counts}


@dataclass(frozen=True)
class Completion:
    """A reply, and the row of the data that it answers."""

    item: dict[str, Any]
    reply: ParsedReply  # the last, in a rollout of several turns
    earlier: Sequence[dict[str, Any]] = ()  # the turns and tool results between the prompt and `reply`

    @classmethod
    def of_text(cls, item: dict[str, Any], text: str) -> Self:
        return cls(item, ParsedReply.of_text(text))

    @cached_property
    def sample(self) -> dict[str, Any]:
        reply = self.reply
        return {
            "output_text": reply.text,
            "output_json": parse_json(reply.text),
            "output_tools": reply.tool_calls or parse_tool_calls(reply.text),
            "output_reasoning": reply.reasoning,
            "output_raw": reply.raw,
            "finish_reason": reply.finish_reason,
            "messages": [*self.earlier, reply.as_message()],
        }

    def require_answer(self) -> None:
        """A reply with no answer must not be graded as an empty one, which `ne` or a reward model could favour."""
        if self.reply.ended_while_reasoning:
            advice = " Raise max_new_tokens." if self.reply.finish_reason == "length" else ""
            raise GradingError(
                f"The reply ended while reasoning, so it has no answer.{advice}", "sample_parse"
            )


def check_nesting(value: Any, what: str) -> None:
    """`json.loads` can give a value so deep that `json.dumps` would raise RecursionError on it."""
    if nests_deeper(value, MAX_VALUE_NESTING):
        raise GradingError(f"{what} is nested deeper than the limit of {MAX_VALUE_NESTING} levels.", "other")


def grade_readable(
    completions: Sequence[Subject],
    read: Callable[[Subject], Input],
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
