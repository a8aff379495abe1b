"""Chat messages and tool definitions, from each dialect into the one form that chat templates take.

A message has `role` and `content` (text, perhaps empty). It may have `name`, `reasoning_content`,
`tool_calls` (whose arguments are objects), `tool_call_id`, and `weight`, which is then 0.
"""

import re
from typing import Any

from megatune_engine.data.findings import excerpt
from megatune_engine.data.json_values import as_text, decode_embedded, kind_of
from megatune_engine.data.limits import MAX_MESSAGES
from megatune_engine.data.names import normalize_name
from megatune_engine.errors import DataError

ChatMessage = dict[str, Any]
Tool = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response"], "tool"),
}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_TEXT_PARTS = {"text", "input_text", "output_text", "refusal"}
_REASONING_PARTS = {"thinking", "reasoning"}


def read_messages(value: Any, what: str = "messages") -> list[ChatMessage]:
    """Tool results may answer calls in another field, so `link_tool_results` comes later."""
    entries = _listed(value, what)
    if len(entries) > MAX_MESSAGES:
        raise DataError(f"{what} holds {len(entries):,} messages, and the limit is {MAX_MESSAGES:,}")
    messages = []
    for number, entry in enumerate(entries, 1):
        try:
            messages.append(_message(_named(entry, "it")))
        except DataError as error:
            raise DataError(f"message {number} of {what}: {error}") from None
    return messages


def holds_messages(value: Any) -> bool:
    """Whether a field that usually holds text has messages instead, sound or not."""
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value))
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    fields = _named(first, "a message")
    role = fields.get("role", fields.get("from"))
    if isinstance(role, str) and normalize_name(role) in _ROLES:
        return True
    return (
        set(fields) in ({"content"}, {"value"}, {"role", "content"}, {"from", "value"}) and value is not first
    )


def link_tool_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Give each call an id, and each result its call's id and name, as some templates need."""
    linked = []
    waiting: dict[str, str] = {}
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            # Nine letters and digits, which the strictest templates demand.
            calls = [{"id": f"c{number:04}{n:04}", **call} for n, call in enumerate(message["tool_calls"])]
            waiting = {call["id"]: call["function"]["name"] for call in calls}
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            named = (call_id for call_id, name in waiting.items() if name == message.get("name"))
            call_id = message.get("tool_call_id") or next(named, next(iter(waiting)))
            if call_id in waiting:
                message = {"name": waiting.pop(call_id), **message, "tool_call_id": call_id}
        linked.append(message)
    return linked


def read_tools(value: Any) -> list[Tool] | None:
    """OpenAI's `tools`, its older `functions`, or either one as a JSON string."""
    functions = [_function(entry, "a tool") for entry in _listed(value, "tools")]
    return [{"type": "function", "function": function} for function in functions] or None


def _message(fields: dict[str, Any]) -> ChatMessage:
    role = _role(fields.get("role", fields.get("from")))
    body = _first(fields, "content", "value", "text", "refusal")
    calls = _listed(_first(fields, "tool_calls", "function_call"), "tool_calls")
    if role == "call":
        role, body, calls = "assistant", None, calls or _listed(body, "the function call")
    reasoning = _first(fields, "reasoning_content", "reasoning", "thinking")
    if body is None and not calls and not reasoning:
        raise DataError("it has no content")
    content, reasoning_parts = _content(body, role)
    message: ChatMessage = {"role": role, "content": content}
    for key in ("name", "tool_call_id"):
        if fields.get(key):
            message[key] = as_text(fields[key])
    if role != "assistant":
        if calls:
            raise DataError(f"only the assistant makes tool calls, but its role is {role}")
        return message
    if reasoning := as_text(reasoning or reasoning_parts):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    if not _carries_loss(_first(fields, "weight", "loss", "train")):
        message["weight"] = 0
    return message


def _role(value: Any) -> str:
    if value is None:
        raise DataError("it has no role")
    if not isinstance(value, str) or normalize_name(value) not in _ROLES:
        raise DataError(f"the role {excerpt(value)} is unknown. Use system, user, assistant or tool")
    return _ROLES[normalize_name(value)]


def _content(body: Any, role: str) -> tuple[str, str]:
    """The text, and any reasoning that came as a content part."""
    if body is None or isinstance(body, str):
        return body or "", ""
    parts = body if isinstance(body, list) else [body]
    kinds = {as_text(part.get("type")) if isinstance(part, dict) else "" for part in parts}
    if role == "tool" and not (kinds and kinds <= _TEXT_PARTS):
        return as_text(body), ""  # a result given as data
    if not isinstance(body, list) and not kinds <= _TEXT_PARTS:
        return as_text(body), ""
    texts: list[str] = []
    reasoning: list[str] = []
    for part in parts:
        fields = _named({"text": part} if isinstance(part, str) else part, "a content part")
        kind = normalize_name(as_text(fields.get("type", "text")))
        text = _first(fields, "text", kind)
        if kind not in _TEXT_PARTS | _REASONING_PARTS:
            raise DataError(f"it has a content part of type {excerpt(kind)}, and only text can be trained")
        if text is None:
            raise DataError("one of its content parts has no text")
        (reasoning if kind in _REASONING_PARTS else texts).append(as_text(text))
    return "".join(texts), "".join(reasoning)


def _call(entry: Any) -> dict[str, Any]:
    function = _function(entry, "a tool call")
    arguments = _first(function, "arguments", "parameters", "args")
    what = f"the arguments field of the call to {excerpt(function['name'])}"
    for _ in range(2):  # as a JSON string, which an exporter may have encoded once more
        if isinstance(arguments, str):
            arguments = decode_embedded(arguments, what) if arguments.strip() else None
    if not isinstance(arguments, dict | None):
        raise DataError(f"{what} must be an object, not {kind_of(arguments)}")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    call_id = _named(entry, "a tool call").get("id")
    return {"id": as_text(call_id), **call} if call_id else call


def _function(entry: Any, what: str) -> dict[str, Any]:
    """The function inside a tool or a call, whether or not `function` wraps it."""
    fields = _named(entry, what)
    function = _named(fields.get("function", fields), f"the function of {what}")
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise DataError(f"{what} has no function name")
    return {key: item for key, item in function.items() if key != "type"}


def _carries_loss(weight: Any) -> bool:
    spelled = "1" if weight is None else as_text(weight).strip().lower()
    if spelled not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise DataError(f"weight must be 0 or 1, not {excerpt(weight)}")
    return spelled in ("1", "1.0", "true")


def _listed(value: Any, what: str) -> list[Any]:
    """A list, a lone object, or either one as a JSON string."""
    if isinstance(value, str):
        value = decode_embedded(value, what) if value.strip() else None
    if not isinstance(value, list | dict | None):
        raise DataError(f"{what} must be a list, not {kind_of(value)}")
    return [value] if isinstance(value, dict) else value or []


def _named(value: Any, what: str) -> dict[str, Any]:
    """An object's fields by their normalized names. Null is the same as absent."""
    if not isinstance(value, dict):
        raise DataError(f"{what} must be an object, not {kind_of(value)}")
    return {normalize_name(key): item for key, item in value.items() if item is not None}


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)
