"""Cuts a growing reply into the pieces that a client is sent. Nothing that was sent is ever taken back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from megatune_engine.generation.logprobs import AnswerLogprobs
from megatune_engine.generation.parsing import (
    OPEN_CALL,
    FinishReason,
    ParsedReply,
    call_spans,
    parse_tool_calls,
)
from megatune_engine.generation.requests import Reply
from megatune_engine.generation.responses.excerpts import Excerpt

_JSON_STARTS = ("{", "[", "`")


@dataclass(frozen=True, kw_only=True)
class ChatDelta:
    index: int  # of the choice
    text: str
    reasoning: str = ""
    logprobs: list[dict[str, Any]] = field(default_factory=list)  # of the tokens that begin in `text`
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # on a choice's last delta only
    finish_reason: FinishReason | None  # likewise
    prompt_tokens: int
    completion_tokens: int  # of this choice, so far


class DeltaStream:
    """Makes one choice's deltas. `stop` strings apply only to the answer, since in reasoning they would leave none."""

    def __init__(
        self,
        index: int,
        prompt_tokens: int,
        stop: Sequence[str],
        *,
        has_tools: bool,
        logprobs: AnswerLogprobs | None,
    ) -> None:
        self._index, self._prompt_tokens = index, prompt_tokens
        self._has_tools, self._logprobs = has_tools, logprobs
        self._stop = [text for text in stop if text]
        self._sent_text = self._sent_reasoning = 0
        self.sent_tokens = 0

    def after(self, reply: Reply, parsed: ParsedReply, answer: Excerpt) -> ChatDelta:
        """The delta for the newest token. Text that may yet become a stop string or a call is held back."""
        calls, finish_reason = parsed.tool_calls, parsed.finish_reason
        if cuts := [answer.text.index(mark) for mark in self._stop if mark in answer.text]:
            answer, finish_reason = answer[: min(cuts)], "stop"
        if finish_reason is None:
            certain = _before_any(self._before_possible_call(answer.text), self._stop)
            answer = answer[: len(certain)]
        elif self._has_tools and not calls and (calls := parse_tool_calls(answer.text)):
            answer = answer.without(call_spans(answer.text))

        new, reasoning = answer[self._sent_text :], parsed.reasoning[self._sent_reasoning :]
        self._sent_text += len(new.text)
        self._sent_reasoning += len(reasoning)
        self.sent_tokens = len(reply.tokens)
        return ChatDelta(
            index=self._index,
            text=new.text,
            reasoning=reasoning,
            logprobs=self._logprobs.of(reply, new.offsets) if self._logprobs else [],
            tool_calls=calls,
            finish_reason=finish_reason,
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self.sent_tokens,
        )

    def _before_possible_call(self, text: str) -> str:
        """Any model may write a call as plain JSON or in `<tool_call>` tags. Only its end shows whether it did."""
        if not self._has_tools:
            return text
        if not text.strip() or text.lstrip().startswith(_JSON_STARTS):
            return ""
        return _before_any(text.partition(OPEN_CALL)[0], [OPEN_CALL])


def _before_any(text: str, marks: Sequence[str]) -> str:
    """`text` without an end that may yet become one of `marks`."""
    held_back = 0
    for mark in marks:
        for length in range(1, min(len(mark), len(text) + 1)):
            if text.endswith(mark[:length]):
                held_back = max(held_back, length)
    return text[: len(text) - held_back]
