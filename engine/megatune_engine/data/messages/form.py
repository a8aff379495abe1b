"""The form of a message once it is read, and the names that files give to its role and its content."""

from typing import Any

from megatune_engine.data.fields.names import normalize_name

ChatMessage = dict[str, Any]
Tool = dict[str, Any]

ROLE_FIELDS = ("role", "from")
CONTENT_FIELDS = ("content", "value", "text", "parts", "refusal")

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response"], "tool"),
}


def role_named(name: Any) -> str | None:
    """None if the name is unknown. "call" is an assistant message whose content is a tool call."""
    return _ROLES.get(normalize_name(name)) if isinstance(name, str) else None


def is_reply(message: ChatMessage) -> bool:
    return bool(message["role"] == "assistant")


def as_context(messages: list[ChatMessage]) -> list[ChatMessage]:
    """The same messages, with no loss on their replies."""
    return [{**message, "weight": 0} if is_reply(message) else message for message in messages]
