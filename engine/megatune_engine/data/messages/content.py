"""A message's content, which may be text, data, or parts that hold text, reasoning, tool calls and results."""

from typing import Any

from megatune_engine.data.fields.flags import as_flag
from megatune_engine.data.fields.loss_marks import take_marks
from megatune_engine.data.fields.objects import Fields, decoded, is_blank, named, normalized, take
from megatune_engine.data.findings import RowNotes, excerpt
from megatune_engine.data.json_values import as_text
from megatune_engine.data.messages import part_kinds
from megatune_engine.data.messages.form import ChatMessage
from megatune_engine.data.messages.tool_calls import CALL_ID_FIELDS, take_call
from megatune_engine.errors import DataError


class Content:
    """Gathers what one message holds."""

    def __init__(self, note: RowNotes) -> None:
        self.texts: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[ChatMessage] = []
        self.marks: list[Fields] = []  # the loss marks of each text or call that is not empty
        self._note = note

    def add_body(self, body: Any, role: str | None) -> None:
        """The value of `content`. A tool's result is often data, and a reply may be."""
        if _is_parts(body, role):
            self.add_parts(body)
        elif role == "tool":
            self._add(self.texts, as_text(body), {})
        else:
            self._add(self.texts, literal_text(body, "a message's content", self._note), {})

    def add_reasoning(self, value: Any) -> None:
        """The value of a reasoning field. It replaces any reasoning parts, which tend to repeat it."""
        in_parts, self.reasoning = "".join(self.reasoning), []
        if part_kinds.holds_parts(value, bare_text=True):
            self._add_text(self.reasoning, value, {})
        else:
            self._add(self.reasoning, literal_text(value, "reasoning", self._note), {})
        if in_parts not in "".join(self.reasoning):
            self._note("a message has reasoning in a field and in its parts, and only the field is used")

    def add_call(self, fields: Fields) -> None:
        self.calls.append(take_call(fields))
        self.marks.append(take_marks(fields))
        note_unread(fields, self._note)

    def add_parts(self, parts: Any) -> None:
        for part in parts if isinstance(parts, list) else [parts]:
            self._add_part(named({"text": part} if isinstance(part, str) else part, "a content part"))

    def _add_part(self, fields: Fields) -> None:
        kind = part_kinds.kind_of_part(fields)
        if fields and fields.keys() <= part_kinds.NO_TEXT:
            return
        is_keyed = fields.pop("type", None) is None  # Bedrock's and Gemini's form
        if is_keyed and kind != "text" and "text" in fields:
            self._add_text(self.texts, fields.pop("text"), {})
        if kind in part_kinds.CALLS:
            self.add_call(_with_payload(fields, kind))
        elif kind in part_kinds.RESULTS:
            self._add_result(fields, kind)
        elif kind in part_kinds.TEXT or kind in part_kinds.REASONING:
            self._add_text_part(fields, kind)
        else:
            raise DataError(f"it has a content part of type {excerpt(kind)}, and only text can be trained")

    def _add_text_part(self, fields: Fields, kind: str) -> None:
        value = take(fields, "text", kind, "value", "content", "reasoning_text")
        if value is None:
            others = f", only {excerpt(next(iter(fields)))}" if fields else ""
            raise DataError(f"one of its content parts has no text{others}, and only text can be trained")
        if kind == "text" and normalized(value).keys().isdisjoint({"text", "value"}):
            value = literal_text(value, "a content part's text", self._note)
        is_thought = as_flag(fields.get("thought"))  # Gemini's form of reasoning
        if is_thought is not None:
            del fields["thought"]
        pieces = self.reasoning if is_thought or kind in part_kinds.REASONING else self.texts
        self._add_text(pieces, value, take_marks(fields))
        note_unread(fields, self._note)

    def _add_text(self, pieces: list[str], value: Any, marks: Fields) -> None:
        """Text may lie deeper, as in Bedrock's {"reasoningText": {"text": ...}}."""
        if not isinstance(value, list | dict):
            self._add(pieces, as_text(value), marks)
            return
        inner = Content(self._note)
        inner.add_parts(value)
        if inner.calls or inner.results:
            raise DataError("it has a tool call or a tool's result where text belongs")
        pieces += inner.reasoning + inner.texts
        self.marks += [own or marks for own in inner.marks] + ([marks] if marks else [])

    def _add(self, pieces: list[str], text: str, marks: Fields) -> None:
        pieces.append(text)
        if text.strip():
            self.marks.append(marks)

    def _add_result(self, fields: Fields, kind: str) -> None:
        value = fields.get("value")
        if value is None or {"name", "content"} <= normalized(value).keys():  # else `value` is the result
            fields = _with_payload(fields, kind)
        if "response" in fields:
            text = as_text(fields.pop("response"))
        else:
            text = self._result_text(take(fields, "content", "value", "text"))
        if not is_blank(fields.get("parts")):
            raise DataError("a tool's result has media in its parts, and only text can be trained")
        result: ChatMessage = {"role": "tool", "content": text}
        if name := take(fields, "name"):
            result["name"] = as_text(name)
        if call_id := take(fields, *CALL_ID_FIELDS):
            result["tool_call_id"] = as_text(call_id)
        self.results.append(result)
        if fields.get("status") == "success" or fields.get("is_error") is False:
            take(fields, "status", "is_error")
        note_unread(fields, self._note)

    def _result_text(self, body: Any) -> str:
        """Bedrock gives a result as blocks of `text` or `json`. Each goes on a line of its own."""
        if body is None:
            return ""
        blocks = body if isinstance(body, list) else [body]
        inner = Content(self._note)
        for block in blocks:
            if normalized(block).keys() == {"json"}:
                inner.texts.append(as_text(normalized(block)["json"]))
            elif part_kinds.holds_parts(block, bare_text=True):
                inner._add_text(inner.texts, block, {})
            else:
                return as_text(body)
        return "\n".join(inner.texts)


def literal_text(value: Any, what: str, note: RowNotes) -> str:
    """Any value as text, with a warning where that text is JSON."""
    if value == []:
        return ""
    if isinstance(value, dict | list):
        note(f"{what} is a list or an object, and is trained as its JSON text")
    return as_text(value)


def note_unread(fields: Fields, note: RowNotes) -> None:
    for name, value in fields.items():
        if name not in part_kinds.NO_TEXT and not is_blank(value):
            note.unread(name)


def _is_parts(body: Any, role: str | None) -> bool:
    if isinstance(body, list) and role != "tool":
        return True
    # This is a lone object or a tool's result. Real reasoning and calls come in a reply's list, so it is data.
    if part_kinds.has_reasoning_or_calls(body):
        return False
    return part_kinds.holds_parts(body, bare_text=role in ("system", "user"))


def _with_payload(fields: Fields, kind: str) -> Fields:
    """A call or a result lies in the part itself, under the name of its kind, or under `value`."""
    payload = take(fields, kind, "value")
    return fields if payload is None else {**fields, **named(decoded(payload), f"its {kind} part")}
