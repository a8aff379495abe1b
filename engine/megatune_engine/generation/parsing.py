"""The parts of a reply, and what can be read from its text with no model at hand. It imports no torch."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, Self

FinishReason = Literal["stop", "length"]

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
OPEN_CALL, _CLOSE_CALL = "<tool_call>", "</tool_call>"
_TAGGED = re.compile(rf"{OPEN_CALL}.*?(?:{_CLOSE_CALL}|(?={OPEN_CALL})|\Z)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class ParsedReply:
    text: str  # the answer
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # written in the model's own form
    raw: str = ""  # all that the model wrote before the stop token
    finish_reason: FinishReason | None = "stop"  # None while it is being written

    @classmethod
    def of_text(cls, text: str) -> Self:
        """A reply of no known model, all of which is the answer."""
        return cls(text=text, raw=text)

    @property
    def ended_while_reasoning(self) -> bool:
        return bool(self.reasoning.strip()) and not (self.text.strip() or self.tool_calls)

    def as_message(self) -> dict[str, Any]:
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        given = {name: value for name, value in extras.items() if value}
        return {"role": "assistant", "content": self.text, **given}


def parse_json(text: str) -> Any:
    """The value of a reply that is JSON and nothing else, with or without a code fence; otherwise None."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None


def parse_tool_calls(text: str) -> list[dict[str, Any]]:
    """Calls in `<tool_call>` tags, or a reply that is one JSON call or a list of them, in OpenAI's shape."""
    tagged = [piece.partition(_CLOSE_CALL)[0] for piece in text.split(OPEN_CALL)[1:]]
    functions = []
    for value in map(parse_json, tagged or [text]):
        for candidate in value if isinstance(value, list) else [value]:
            match candidate:
                case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
                    functions.append((name, given))
    return openai_calls(functions)


def call_spans(text: str) -> list[tuple[int, int]]:
    """Where the calls lie that `parse_tool_calls` finds in `text`. A malformed call is not among them."""
    if OPEN_CALL not in text:
        return [(0, len(text))] if parse_tool_calls(text) else []
    return [call.span() for call in _TAGGED.finditer(text) if parse_tool_calls(call[0])]


def openai_calls(functions: Iterable[tuple[str, Any]]) -> list[dict[str, Any]]:
    """Tool calls in OpenAI's shape, from each one's name and arguments."""
    calls = []
    for number, (name, given) in enumerate(functions):
        function = {"name": without_surrogates(name), "arguments": _as_json(given)}
        calls.append({"id": f"call_{number}", "type": "function", "function": function})
    return calls


def without_surrogates(text: str) -> str:
    """A JSON escape can stand for half a surrogate pair, which no tokenizer or chat template takes."""
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def _as_json(arguments: Any) -> str:
    """Arguments that are already a string stay as the model wrote them, unless they escape half a surrogate pair."""
    is_text = isinstance(arguments, str)
    written = json.dumps(parse_json(arguments) if is_text else arguments, ensure_ascii=False)
    return without_surrogates(arguments if is_text and not _SURROGATE.search(written) else written)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
