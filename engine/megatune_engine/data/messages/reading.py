"""A list of messages in any dialect. One entry may give several, as a turn does, or a list of tool results."""

from typing import Any

from megatune_engine.data.fields.loss_marks import is_masked, is_reply_trained, take_marks
from megatune_engine.data.fields.objects import Fields, is_blank, listed, named, take
from megatune_engine.data.findings import Findings, RowNotes, excerpt
from megatune_engine.data.json_values import as_text
from megatune_engine.data.limits import MAX_MESSAGES
from megatune_engine.data.messages.content import Content, note_unread
from megatune_engine.data.messages.form import CONTENT_FIELDS, ROLE_FIELDS, ChatMessage, role_named
from megatune_engine.errors import DataError

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TURN_FIELDS = {
    "system": ("system",),
    "user": ("human", "user", "input"),
    "assistant": ("assistant", "gpt", "bot", "output"),
}


def read_messages(value: Any, what: str = "messages", note: RowNotes | None = None) -> list[ChatMessage]:
    """Tool results may answer calls in another field, so `link_tool_results` comes later."""
    note = note or RowNotes(Findings(what), what)  # a caller with no file has nobody to warn
    entries = listed(value, what)
    _check_count(len(entries), what)
    messages: list[ChatMessage] = []
    for number, entry in enumerate(entries, 1):
        try:
            fields = named(entry, "it")
            role = take(fields, *ROLE_FIELDS)
            if role is None and fields.keys().isdisjoint(CONTENT_FIELDS):
                messages += _turn(fields, note)
                if _ends_with_unprompted_reply(messages):
                    note("a turn has a reply and no prompt")
            else:
                messages += _message(_role(role), fields, note)
        except DataError as error:
            raise DataError(f"message {number} of {what}: {error}") from None
    _check_count(len(messages), what)
    return messages


def _check_count(count: int, what: str) -> None:
    if count > MAX_MESSAGES:
        raise DataError(f"{what} holds {count:,} messages, and the limit is {MAX_MESSAGES:,}")


def _role(name: Any) -> str | None:
    role = role_named(name)
    if name is not None and role is None:
        raise DataError(f"the role {excerpt(name)} is unknown. Use system, user, assistant or tool")
    return role


def _turn(fields: Fields, note: RowNotes) -> list[ChatMessage]:
    """A turn such as {"human": ..., "assistant": ...}. Its other fields belong to its last message."""
    if ("input" in fields) != ("output" in fields):  # alone, either may be a tool's
        raise DataError("it has no role, and a turn needs both input and output")
    bodies = {}
    for role, names in _TURN_FIELDS.items():
        present = [name for name in names if name in fields]
        if len(present) > 1:
            raise DataError(f"both {present[0]!r} and {present[1]!r} could be the {role} message")
        body = take(fields, *present)
        if body is not None and not (role == "system" and is_blank(body)):
            bodies[role] = body
    if not bodies:
        raise DataError("it has no role")
    last = list(bodies)[-1]
    messages = []
    for role, body in bodies.items():
        messages += _message(role, {"content": body, **(fields if role == last else {})}, note)
    return messages


def _ends_with_unprompted_reply(messages: list[ChatMessage]) -> bool:
    *before, last = [message["role"] for message in messages[-2:]]
    return last == "assistant" and before not in (["user"], ["tool"])


def _message(role: str | None, fields: Fields, note: RowNotes) -> list[ChatMessage]:
    if role not in (None, "call") and len(fields) == 1:  # a shortcut for most messages, which are only text
        text = fields.get("content", fields.get("value"))
        if isinstance(text, str):
            return [{"role": role, "content": text}]
    content = _take_content(role, fields, note)
    role = "assistant" if role == "call" else role
    message: ChatMessage = {"role": role, "content": "".join(content.texts)}
    for key in ("name", "tool_call_id"):
        if value := take(fields, key):
            message[key] = as_text(value)
    marks = take_marks(fields)
    note_unread(fields, note)
    if content.results and not (message["content"].strip() or content.calls or content.reasoning):
        return _results(content, message)
    if role is None:
        raise DataError("it has no role")
    if role == "assistant":
        return [_reply(message, content, marks)]
    if content.calls:
        raise DataError(f"only the assistant makes tool calls, but its role is {role}")
    if content.reasoning:
        note(f"the reasoning in a {role} message is not used")
    if not all(is_masked(given) for given in (marks, *content.marks) if given):
        note(f"a {role} message is marked to carry loss, but only the assistant's messages do")
    return [*content.results, message]


def _take_content(role: str | None, fields: Fields, note: RowNotes) -> Content:
    content = Content(note)
    field = next((name for name in CONTENT_FIELDS if name in fields), None)
    body = fields.pop(field) if field else None
    calls = listed(take(fields, "tool_calls", "function_call"), "tool_calls")
    if role == "call":
        body, calls = None, calls or listed(body, "the function call")
    reasoning = None
    if role in ("assistant", "call"):  # `thinking: true` is a setting, and not the reasoning itself
        names = [name for name in _REASONING_FIELDS if not isinstance(fields.get(name), bool)]
        reasoning = take(fields, *names)
    if body is None and not calls and not reasoning:
        raise DataError("it has no content")
    if body is not None and field == "parts":
        content.add_parts(body)
    elif body is not None:
        content.add_body(body, role)
    if reasoning:
        content.add_reasoning(reasoning)
    for call in calls:
        content.add_call(named(call, "a tool call"))
    return content


def _results(content: Content, message: ChatMessage) -> list[ChatMessage]:
    """Bedrock and Gemini put tool results in a message of another role, which then holds nothing else."""
    if message["role"] != "tool":
        return content.results
    return [{**message, **result} for result in content.results]


def _reply(message: ChatMessage, content: Content, marks: Fields) -> ChatMessage:
    if content.results:
        raise DataError("it holds both a reply and a tool's result. Give the result a message of its own")
    if reasoning := "".join(content.reasoning):
        message["reasoning_content"] = reasoning
    if content.calls:
        message["tool_calls"] = content.calls
    if not is_reply_trained(marks, content.marks):
        message["weight"] = 0
    return message
