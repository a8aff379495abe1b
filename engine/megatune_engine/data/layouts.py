"""From a record in any layout to what its method trains on.

A layout is a way to give the prompt, joined to a way to give the reply. Each row is read by itself, so a
file may mix layouts. Nothing here imports torch or transformers.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from megatune_engine.catalog import METHODS
from megatune_engine.data.columns import Columns, Parts, listing
from megatune_engine.data.entries import Conversation, Document, Entry, GradedPrompt, Preference
from megatune_engine.data.findings import Note
from megatune_engine.data.formats import Record, Source, open_source, records
from megatune_engine.data.implicit_prompts import split_messages, split_texts
from megatune_engine.data.json_values import as_text, decode_embedded
from megatune_engine.data.messages import (
    ChatMessage,
    holds_messages,
    link_tool_results,
    read_messages,
    read_tools,
)
from megatune_engine.data.names import PART_OF, normalize_name
from megatune_engine.errors import DataError
from megatune_engine.spec import DataFile, Method

# A row with `text` and one of these is a labelled example. As raw text, its label would never be learned.
_LABELS = {"label", "labels", "label_text", "category", "class", "intent", "sentiment", "summary", "target"}
_WRAPPERS = {"data", "rows", "records", "examples", "items", "train"}
_SETTINGS = {"parallel_tool_calls", "tool_choice"}  # of OpenAI's rows; they change no text
_MAX_UNUSED_FIELDS = 100


def check_layout(file: DataFile, method: Method, columns: Mapping[str, str]) -> set[str]:
    """The fields that every row has, or a DataError that lists the rows that `method` cannot use."""
    common: set[str] | None = None
    with open_source(file) as source:
        for record, entry in entries(source, method, columns):
            fields = entry.item if isinstance(entry, GradedPrompt) else record.fields
            common = set(fields) if common is None else common.intersection(fields)
    return common or set()


def entries(source: Source, method: Method, columns: Mapping[str, str]) -> Iterator[tuple[Record, Entry]]:
    """The rows that make sense. The others go to `source.findings`."""
    matcher = Columns(columns)
    unused: set[str] = set()
    for record in records(source, matcher.mapped.values()):
        try:
            parts = matcher.parts(_unwrapped(record.fields))
            entry = _entry(record, parts, method, partial(source.findings.note, record.place))
        except DataError as error:
            source.findings.error(record.place, str(error))
            continue
        # A grader sees every field, so a graded prompt leaves none unused.
        if not isinstance(entry, GradedPrompt) and len(unused) < _MAX_UNUSED_FIELDS:
            unused.update(parts.unused())
        yield record, entry
    if unused := unused - _SETTINGS:
        source.findings.warn(f"training does not use {listing(sorted(unused))}.")


def _entry(record: Record, parts: Parts, method: Method, note: Note) -> Entry:
    if METHODS[method].data == "prompts":
        return _graded_prompt(parts, record.fields, note)
    if METHODS[method].data == "pairs":
        return _preference(parts, note)
    if _is_raw_text(parts):
        return Document(_text(parts.take("text"), "text", note), ends=not record.continues)
    return _conversation(parts, note)


def _unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's preference rows keep their messages and tools inside `input`."""
    for name, value in fields.items():
        is_input = isinstance(value, dict) and normalize_name(name) == "input"
        if is_input and "messages" in map(normalize_name, value):
            return {**{key: item for key, item in fields.items() if key != name}, **value}
    return fields


def _is_raw_text(parts: Parts) -> bool:
    if "text" in parts.mapped:
        return True
    if "text" not in parts:
        return False
    others = {normalize_name(name) for name in parts.unused()} - {"text"}
    return not any(name in _LABELS or name in PART_OF for name in others)


def _conversation(parts: Parts, note: Note) -> Conversation:
    messages = _prompt(parts, note)
    if messages and "completion" in parts and ("messages" not in parts or not _is_reply(messages[-1])):
        messages = _completed(messages, parts, note)
    elif "chosen" in parts and not any(map(_is_reply, messages[-1:])):
        for_pairs = " or ".join(name for name, method in METHODS.items() if method.data == "pairs")
        raise DataError(
            f"the row is a preference pair. Use the method {for_pairs}, or train on the better reply "
            'with columns {"completion": "chosen"}'
        )
    elif "messages" not in parts:
        raise _unknown_layout(parts, "messages, or a prompt and a completion, or text alone", "completion")
    if not any(map(_is_reply, messages)):
        raise DataError("the conversation has no assistant message, so there is nothing to learn")
    if not _is_reply(messages[-1]):
        note("the messages after the last reply are not used")
    return _with_tools(parts, messages, note)


def _completed(prompt: list[ChatMessage], parts: Parts, note: Note) -> list[ChatMessage]:
    """Replies inside the prompt carry no loss, except in Alpaca's `history`, which is there to be learned."""
    completion = _as_messages(parts.take("completion"), "assistant", "completion", note)
    if reasoning := parts.take("reasoning"):
        completion[-1]["reasoning_content"] = as_text(reasoning)
    if not _is_reply(completion[0]) and prompt[-1] in completion:  # it repeats the prompt
        return _with_system(parts, completion, note)
    if "history" not in parts:
        prompt = [{**message, "weight": 0} if _is_reply(message) else message for message in prompt]
    return prompt + completion


def _preference(parts: Parts, note: Note) -> Preference:
    if "chosen" not in parts or "rejected" not in parts:
        raise _unknown_layout(parts, "a prompt with a chosen and a rejected reply", "chosen", "rejected")
    chosen = _as_messages(parts.take("chosen"), "assistant", "chosen", note)
    rejected = _as_messages(parts.take("rejected"), "assistant", "rejected", note)
    if not _is_reply(chosen[0]):  # each side repeats the prompt
        prompt, chosen, rejected = split_messages(chosen, rejected)
        prompt = _with_system(parts, prompt, note)
    elif not (prompt := _prompt(parts, note)):
        prompt, chosen, rejected = split_texts(chosen[0]["content"], rejected[0]["content"], note)
    elif _is_reply(prompt[-1]):
        raise DataError("the prompt of a preference pair must not end with an assistant message")
    if not prompt or not all(_is_reply(side[0]) and _is_reply(side[-1]) for side in (chosen, rejected)):
        raise DataError("chosen and rejected must be assistant replies to one and the same prompt")
    return Preference(
        _with_tools(parts, prompt, note),
        link_tool_results(prompt + chosen)[len(prompt) :],
        link_tool_results(prompt + rejected)[len(prompt) :],
    )


def _graded_prompt(parts: Parts, fields: dict[str, Any], note: Note) -> GradedPrompt:
    messages = _prompt(parts, note)
    while messages and _is_reply(messages[-1]):
        note("the final assistant message is left out of the prompt, since the model writes its own")
        messages.pop()
    if not messages:
        raise _unknown_layout(parts, "messages or a prompt")
    prompt = _with_tools(parts, messages, note)
    item = {**{normalize_name(name): value for name, value in fields.items()}, **fields}
    item["messages"] = prompt.messages  # in every layout, for a reward model to render in its own way
    return GradedPrompt(prompt, {**item, "tools": prompt.tools} if prompt.tools else item)


def _prompt(parts: Parts, note: Note) -> list[ChatMessage]:
    """All that comes before the reply; for a chat layout, the whole conversation."""
    if "messages" in parts:
        return _with_system(parts, read_messages(parts.take("messages")), note)
    if "prompt" not in parts and "input" not in parts:
        return []
    first, *more = [part for part in ("prompt", "input") if part in parts]
    turns = _as_messages(parts.take(first), "user", first, note)
    if more and (addition := _text(parts.take("input"), "input", note)).strip():
        turns[-1]["content"] = "\n\n".join(filter(None, [turns[-1]["content"], addition]))
    return _with_system(parts, _history(parts.take("history")) + turns, note)


def _with_system(parts: Parts, messages: list[ChatMessage], note: Note) -> list[ChatMessage]:
    if "system" not in parts or not messages or messages[0]["role"] == "system":
        return messages
    system = _text(parts.take("system"), "system", note)
    return [{"role": "system", "content": system}, *messages] if system.strip() else messages


def _with_tools(parts: Parts, messages: list[ChatMessage], note: Note) -> Conversation:
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        note("a prompt is empty")
    return Conversation(link_tool_results(messages), read_tools(parts.take("tools")))


def _history(value: Any) -> list[ChatMessage]:
    """Alpaca's earlier turns, as [prompt, reply] pairs."""
    if isinstance(value, str) and value.strip():
        value = decode_embedded(value, "history")
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        roles = ("user", "assistant")
        value = [{"role": r, "content": text} for pair in value for r, text in zip(roles, pair, strict=True)]
    return read_messages(value, "history")


def _as_messages(value: Any, role: str, what: str, note: Note) -> list[ChatMessage]:
    """A field that holds either messages, or the text of one message in `role`."""
    if holds_messages(value):
        return read_messages(value, what)
    return [{"role": role, "content": _text(value, what, note)}]


def _text(value: Any, what: str, note: Note) -> str:
    if value == []:
        return ""
    if isinstance(value, dict | list):
        note(f"{what} is a list or an object, and is trained as its JSON text")
    return as_text(value)


def _is_reply(message: ChatMessage) -> bool:
    return bool(message["role"] == "assistant")


def _unknown_layout(parts: Parts, wanted: str, *reply_parts: str) -> DataError:
    present = [name for name, value in parts.fields.items() if value is not None]
    for name in present:
        if normalize_name(name) in _WRAPPERS and isinstance(parts.fields[name], list):
            return DataError(
                f"the rows seem to be inside the field {name!r}. Save that list as the whole file"
            )
    example = ", ".join(f'"{part}": "FIELD"' for part in ("prompt", *reply_parts))
    return DataError(
        f"the row has {listing(present)}, but this method needs {wanted}. If those have other names, map "
        f"them with columns, as in {{{example}}}"
    )
