"""Tool calls, and the link between each call and its result."""

from typing import Any

from megatune_engine.data.fields.objects import Fields, named, take
from megatune_engine.data.findings import excerpt
from megatune_engine.data.json_values import as_text, decode_embedded, kind_of
from megatune_engine.data.messages.form import ChatMessage
from megatune_engine.data.messages.tools import function_name
from megatune_engine.errors import DataError

CALL_ID_FIELDS = ("id", "tool_use_id", "tool_call_id")


def take_call(fields: Fields) -> dict[str, Any]:
    """The call in OpenAI's form, whether or not `function` wraps it. What is not read stays in `fields`."""
    call_id = take(fields, *CALL_ID_FIELDS)
    if "function" in fields:
        fields.update(named(fields.pop("function"), "the function of a tool call"))
    name = function_name(fields, "a tool call")
    for read in ("name", "type", "index"):
        fields.pop(read, None)
    arguments = take(fields, "arguments", "parameters", "args", "input")
    what = f"the arguments field of the call to {excerpt(name)}"
    for _ in range(2):  # as a JSON string, which an exporter may have encoded once more
        if isinstance(arguments, str):
            arguments = decode_embedded(arguments, what) if arguments.strip() else None
    if not isinstance(arguments, dict | None):
        raise DataError(f"{what} must be an object, not {kind_of(arguments)}")
    call = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    return {"id": as_text(call_id), **call} if call_id else call


def link_tool_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Give each call an id, and each result its call's id and name, as some templates need."""
    linked = []
    waiting: dict[str, str] = {}  # the function of each call that has no result yet, by id
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            # Nine letters and digits, which the strictest templates demand.
            calls = [{"id": f"c{number:04}{n:04}", **call} for n, call in enumerate(message["tool_calls"])]
            waiting = {call["id"]: call["function"]["name"] for call in calls}
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            # A result with no id answers the first open call to its function, or else the first of all.
            same_name = (call_id for call_id, name in waiting.items() if name == message.get("name"))
            call_id = message.get("tool_call_id") or next(same_name, next(iter(waiting)))
            if call_id in waiting:
                message = {"name": waiting.pop(call_id), **message, "tool_call_id": call_id}
        linked.append(message)
    return linked
