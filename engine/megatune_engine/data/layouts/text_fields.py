"""The fields of a row that usually hold text, such as `prompt`, but may hold messages or content parts."""

import re
from typing import Any

from megatune_engine.data.fields.objects import decoded, normalized, take
from megatune_engine.data.findings import RowNotes
from megatune_engine.data.messages import ChatMessage, read_messages
from megatune_engine.data.messages.content import literal_text
from megatune_engine.data.messages.form import ROLE_FIELDS, role_named
from megatune_engine.data.messages.part_kinds import holds_parts
from megatune_engine.errors import DataError

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_JSON_WITH_ROLE = re.compile(r'\s*[\[{].*"(role|from)"', re.DOTALL | re.IGNORECASE)
_MESSAGE_SHAPES = ({"content"}, {"value"}, {"role", "content"}, {"from", "value"})


def as_messages(value: Any, role: str, what: str, note: RowNotes) -> list[ChatMessage]:
    """A field that holds either messages, or the content of one message in `role`."""
    if _holds_messages(value):
        return read_messages(value, what, note)
    if _is_message(_embedded_json(value), role):
        if what in ("chosen", "rejected"):  # ShareGPT's pairs have one message a side, which a cell may hold
            return read_messages(value, what, note)
        note(f"{what} is text that spells a message in JSON, and is trained as written")
    if isinstance(value, list | dict) and (parts := _parts_in(value, role)):
        return read_messages({"role": role, "parts": parts}, what, note)
    return [{"role": role, "content": literal_text(value, what, note)}]


def input_text(value: Any, note: RowNotes) -> str:
    """Alpaca's `input`, which is added to the prompt."""
    if isinstance(value, list | dict) and (parts := _parts_in(value, "user")):
        return _text_of(read_messages({"role": "user", "parts": parts}, "input", note), "input")
    return literal_text(value, "input", note)


def reasoning_text(value: Any, note: RowNotes) -> str:
    message = {"role": "assistant", "reasoning_content": value, "content": ""}
    (reply,) = read_messages(message, "reasoning", note)
    if "weight" in reply:
        raise DataError(
            "the reasoning is marked not to be learned, and a reply is trained whole or not at all"
        )
    return str(reply.get("reasoning_content", ""))


def system_text(value: Any, note: RowNotes) -> str:
    """Bedrock's list of parts, Gemini's object with `parts`, or messages. Each part goes on a new line."""
    structure = decoded(value)
    if parts := _parts_in(structure, "system"):
        entries = [{"role": "system", "parts": [part]} for part in parts]
        return _text_of(read_messages(entries, "system", note), "system")
    entries = structure if isinstance(structure, list) else [structure]
    if entries and all(_is_message(entry, "system") for entry in entries):
        return _text_of(read_messages(entries, "system", note), "system")
    return literal_text(value, "system", note)


def _text_of(messages: list[ChatMessage], what: str) -> str:
    if any(message["role"] == "tool" for message in messages):
        raise DataError(f"{what} holds a tool's result, where text belongs")
    return "\n".join(message["content"] for message in messages if message["content"])


def _parts_in(value: Any, role: str) -> list[Any]:
    """The content parts that the value is, or has under `parts`. Empty if it is something else."""
    fields = normalized(value)
    is_wrapped = fields.keys() - {"role"} == {"parts"}
    parts = fields["parts"] if is_wrapped else value
    if is_wrapped and role == "system":  # never data, so a faulty part is refused
        return parts if isinstance(parts, list) and parts else [parts or ""]
    if not isinstance(parts, list):  # a lone object is more likely data
        return []
    return parts if holds_parts(parts, bare_text=is_wrapped or role == "system") else []


def _holds_messages(value: Any) -> bool:
    """Whether the value is meant as messages. Faulty ones count, so that they are refused and not trained as text."""
    if isinstance(value, str):
        if _MESSAGES_AS_TEXT.match(value):
            return True
        entries = _embedded_json(value)
        return isinstance(entries, list) and all(map(_role_of, entries)) and _has_content(entries[0])
    first = value[0] if isinstance(value, list) and value else value
    if _role_of(first) is not None:
        return True
    return isinstance(value, list) and set(normalized(first)) in _MESSAGE_SHAPES


def _embedded_json(value: Any) -> Any:
    """Decodes text that may be messages written as JSON, as a table's cell holds them. Otherwise None."""
    return decoded(value) if isinstance(value, str) and _JSON_WITH_ROLE.match(value) else None


def _is_message(entry: Any, role: str) -> bool:
    return _role_of(entry) == role and _has_content(entry)


def _role_of(entry: Any) -> str | None:
    return role_named(take(normalized(entry), *ROLE_FIELDS)) if isinstance(entry, dict) else None


def _has_content(entry: Any) -> bool:
    return not normalized(entry).keys().isdisjoint({"content", "value", "parts"})
