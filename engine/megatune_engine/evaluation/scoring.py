"""From a model's answers to their scores."""

from collections.abc import Sequence
from typing import Any

from megatune_engine.data.messages import ChatMessage
from megatune_engine.evaluation.candidate import Answer
from megatune_engine.evaluation.cases import Case, answer_in
from megatune_engine.evaluation.outcomes import Outcome
from megatune_engine.generation.parsing import ParsedReply, parse_json
from megatune_engine.graders import Completion, Grade, Grader, GradingContext

_NO_ROOM = "The prompt fills the model's context, so there is no reply."


def score(
    cases: Sequence[Case], answers: Sequence[Answer], grader: Grader | None, context: GradingContext
) -> list[Outcome]:
    replied = [(case, answer.reply) for case, answer in zip(cases, answers, strict=True) if answer.reply]
    if grader and replied:
        grades = iter(grader.grade([Completion(case.item, reply) for case, reply in replied], context))
    else:
        grades = (Grade(float(matches(reply, case.reference or {}))) for case, reply in replied)

    outcomes = []
    for case, answer in zip(cases, answers, strict=True):
        outcome = Outcome(summed_loss=answer.summed_loss, tokens=answer.tokens)
        if reply := answer.reply:
            grade = next(grades)
            outcome.text, outcome.reasoning = reply.text, reply.reasoning
            outcome.tool_calls = reply.tool_calls
            outcome.finish_reason, outcome.error = reply.finish_reason, grade.error
            outcome.score = None if grade.is_ungraded else grade.reward
        elif case.prompt:
            outcome.error = _NO_ROOM
        outcomes.append(outcome)
    return outcomes


def matches(reply: ParsedReply, reference: ChatMessage) -> bool:
    """The same answer but for surrounding white space, and the same calls. Reasoning does not count."""
    # A model whose template has no form for reasoning writes it as text.
    wanted, given = answer_in(reference["content"]).strip(), answer_in(reply.text).strip()
    wanted_calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in reference.get("tool_calls", ())
    ]
    if not wanted_calls and reply.tool_calls:  # the row may spell its calls out as text
        return answer_in(reply.raw).strip() == wanted
    return given == wanted and list(map(_call, reply.tool_calls)) == wanted_calls


def _call(call: dict[str, Any]) -> tuple[str, Any]:
    return call["function"]["name"], parse_json(call["function"]["arguments"])
