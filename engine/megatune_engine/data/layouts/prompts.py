"""The prompt of a row: its messages, system prompt, history and tools, from whichever fields hold them."""

from typing import Any

from megatune_engine.data.entries import Conversation
from megatune_engine.data.findings import RowNotes
from megatune_engine.data.json_values import decode_embedded
from megatune_engine.data.layouts.columns import Parts
from megatune_engine.data.layouts.text_fields import as_messages, input_text, system_text
from megatune_engine.data.messages import ChatMessage, link_tool_results, read_messages, read_tools


def read_prompt(parts: Parts, note: RowNotes) -> list[ChatMessage]:
    """All that comes before the reply; for a chat layout, the whole conversation."""
    history, messages = read_history_and_messages(parts, note)
    return with_system(parts, history + messages, note)


def read_history_and_messages(parts: Parts, note: RowNotes) -> tuple[list[ChatMessage], list[ChatMessage]]:
    """The prompt without the row's `system`: the messages of Alpaca's `history`, and those that follow them."""
    if "messages" in parts:
        return [], read_messages(parts.take("messages"), "messages", note)
    if "prompt" not in parts and "input" not in parts:
        return [], []
    first = "prompt" if "prompt" in parts else "input"
    messages = as_messages(parts.take(first), "user", first, note)
    if first == "prompt" and "input" in parts and (addition := input_text(parts.take("input"), note)).strip():
        messages[-1]["content"] = "\n\n".join(filter(None, [messages[-1]["content"], addition]))
    return _history(parts.take("history"), note), messages


def with_system(parts: Parts, messages: list[ChatMessage], note: RowNotes) -> list[ChatMessage]:
    if "system" not in parts or not messages or messages[0]["role"] == "system":
        return messages
    system = system_text(parts.take("system"), note)
    return [{"role": "system", "content": system}, *messages] if system.strip() else messages


def with_tools(parts: Parts, messages: list[ChatMessage], note: RowNotes) -> Conversation:
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        note("a prompt is empty")
    return Conversation(link_tool_results(messages), read_tools(parts.take("tools")))


def _history(value: Any, note: RowNotes) -> list[ChatMessage]:
    """Alpaca's earlier turns, as [prompt, reply] pairs."""
    if isinstance(value, str) and value.strip():
        value = decode_embedded(value, "history")
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        pairs, value = value, []
        for prompt, reply in pairs:
            value += [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return read_messages(value, "history", note)
