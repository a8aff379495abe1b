"""The rows of an evaluation's file, before any model is involved. Nothing here imports torch."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from megatune_engine.catalog import DEFAULT_METHOD, METHODS
from megatune_engine.data.entries import Conversation, Document, Entry, Excluded, GradedPrompt
from megatune_engine.data.findings import Findings
from megatune_engine.data.formats import open_source
from megatune_engine.data.layouts import entries
from megatune_engine.data.messages import ChatMessage, is_reply
from megatune_engine.errors import DataError
from megatune_engine.evaluation.spec import MOST_ROWS, Questions
from megatune_engine.graders import GradingError, parse_grader

_GRADED_METHOD = next(name for name, method in METHODS.items() if method.takes_grader)


@dataclass(frozen=True)
class Case:
    """One row. Plain text has no `prompt`, and a row that is only a prompt has no `demonstration`."""

    number: int  # among the file's rows, from 1
    place: str  # as errors cite it
    demonstration: Conversation | Document | None  # whose loss is measured, as validation measures it
    prompt: Conversation | None
    reference: ChatMessage | None  # the row's own reply to `prompt`
    item: dict[str, Any] = field(default_factory=dict)  # for the grader


@dataclass(frozen=True)
class _Reading:
    rows: list[tuple[str, Entry]]
    warnings: tuple[str, ...]


def check_questions(questions: Questions) -> None:
    """The API runs this in another process, which should not send the cases back."""
    read_cases(questions)


def read_cases(questions: Questions) -> tuple[list[Case], list[str]]:
    """The file's cases, and the warnings about its rows."""
    try:
        return _matched_cases(questions) if questions.grader is None else _graded_cases(questions)
    except DataError as error:
        error.param = error.param or "file"
        raise


def _matched_cases(questions: Questions) -> tuple[list[Case], list[str]]:
    """With no grader, a reply is scored by whether it matches the row's own."""
    reading, findings, cases = _read(questions, DEFAULT_METHOD), Findings(questions.file.name), []
    for number, (place, entry) in enumerate(reading.rows, start=1):
        match entry:
            case Excluded(reason):
                findings.note(place, f"left out, because {reason}")
            case Document():
                cases.append(Case(number, place, entry, None, None))
            case Conversation(messages, tools):
                replies = [at for at, message in enumerate(messages) if _is_trained_reply(message)]
                if last := max(replies, default=0):  # a reply that opens the conversation has no prompt
                    prompt = Conversation(messages[:last], tools)
                    cases.append(Case(number, place, entry, prompt, messages[last]))
                else:
                    findings.note(place, "left out, because no reply to a prompt carries loss")
    _require_some(cases, findings)
    return cases, [*reading.warnings, *findings.warnings()]


def _graded_cases(questions: Questions) -> tuple[list[Case], list[str]]:
    """The rows are read twice: as prompts, and as demonstrations if they are that too."""
    assert questions.grader is not None
    grader, findings = parse_grader(questions.grader, allow_python=True), Findings(questions.file.name)
    prompts = _read(questions, _GRADED_METHOD)
    try:
        demonstrations = [entry for _, entry in _read(questions, DEFAULT_METHOD).rows]
    except DataError:
        demonstrations = [Excluded("it has no reply")] * len(prompts.rows)
        findings.warn("no loss is measured, since not every row has a reply that could be trained on.")

    cases = []
    both_readings = zip(prompts.rows, demonstrations, strict=True)
    for number, ((place, graded), entry) in enumerate(both_readings, start=1):
        if isinstance(graded, Excluded):
            findings.note(place, f"left out, because {graded.reason}")
            continue
        assert isinstance(graded, GradedPrompt)
        demonstration = entry if isinstance(entry, Conversation) else None
        replies = demonstration.messages[len(graded.prompt.messages) :] if demonstration else []
        reference = replies[0] if replies and _is_trained_reply(replies[0]) else None
        # `item.completion` is the row's answer, unless the row has a `completion` field that is not its reply.
        item = graded.item
        is_taken = "completion" in item and questions.columns.get("completion", "completion") != "completion"
        if reference and not is_taken:
            item = item | {"completion": answer_in(reference["content"])}
        try:
            grader.check_item(item)
        except GradingError as error:
            findings.error(place, f"the row lacks a field that the grader reads. {error}")
        cases.append(Case(number, place, demonstration, graded.prompt, reference, item))
    findings.raise_errors()
    _require_some(cases, findings)
    return cases, [*prompts.warnings, *findings.warnings()]


def _require_some(cases: list[Case], findings: Findings) -> None:
    if not cases:
        findings.fail(None, "\n".join(["every row was left out.", *findings.warnings()]))


def answer_in(text: str) -> str:
    """`text` without a leading `<think>...</think>`."""
    reasoning, end, answer = text.partition("</think>")
    return answer.lstrip() if end and reasoning.lstrip().startswith("<think>") else text


def _is_trained_reply(message: ChatMessage) -> bool:
    """After reading, only a reply that is marked to carry no loss has a `weight`."""
    return is_reply(message) and "weight" not in message


def _read(questions: Questions, method: str) -> _Reading:
    with open_source(questions.file) as source:
        found = islice(entries(source, method, questions.columns), questions.limit or MOST_ROWS + 1)
        rows = [(record.place, entry) for record, entry in found]
    if len(rows) > MOST_ROWS:
        raise DataError(
            f"{questions.file.name} has over {MOST_ROWS:,} rows, the most for an evaluation. Set limit.",
            param="limit",
        )
    return _Reading(rows, source.findings.warnings())
