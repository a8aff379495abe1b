"""Reads each row as an `Entry`: a conversation, a document, a preference pair or a prompt to grade.

A layout is a way to give the prompt, joined to a way to give the reply. Each row is read by itself, so a
file may mix layouts.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from megatune_engine.catalog import METHODS, methods_for
from megatune_engine.data.entries import Conversation, Document, Entry, Excluded, GradedPrompt, Preference
from megatune_engine.data.fields.flags import as_flag
from megatune_engine.data.fields.names import LABEL_NAMES, PART_OF, normalize_name
from megatune_engine.data.findings import RowNotes
from megatune_engine.data.formats import Record, Source, open_source, records
from megatune_engine.data.layouts.columns import Columns, Parts, listing
from megatune_engine.data.layouts.feedback import with_label
from megatune_engine.data.layouts.implicit_prompts import split_messages, split_texts
from megatune_engine.data.layouts.nested_pairs import flattened
from megatune_engine.data.layouts.prompts import (
    read_history_and_messages,
    read_prompt,
    with_system,
    with_tools,
)
from megatune_engine.data.layouts.row_marks import with_row_marks
from megatune_engine.data.layouts.stray_labels import StrayLabels
from megatune_engine.data.layouts.text_fields import as_messages, reasoning_text
from megatune_engine.data.messages import ChatMessage, as_context, is_reply, link_tool_results
from megatune_engine.data.messages.content import literal_text
from megatune_engine.errors import DataError
from megatune_engine.spec import DataFile, Method

# A row with `text` and one of these is an input with its target. As raw text, the target would never be learned.
_TARGETS = {"label", "labels", "label_text", "category", "class", "intent", "sentiment", "summary", "target"}
# A JSON file may hold all its rows in one such field.
_WRAPPERS = {"data", "rows", "records", "examples", "items", "train"}
_SETTINGS = {"parallel_tool_calls", "tool_choice", "schema_version", "tool_config"}  # they change no text
_MAX_UNUSED_FIELDS = 100
_MASKED_PAIR = Excluded("a reply of the pair is marked not to be learned")


def check_layout(file: DataFile, method: Method, columns: Mapping[str, str]) -> set[str]:
    """The fields that every row has, or a DataError that lists the rows that `method` cannot use."""
    common: set[str] | None = None
    with open_source(file) as source:
        for record, entry in entries(source, method, columns):
            if isinstance(entry, Excluded):
                continue
            fields = entry.item if isinstance(entry, GradedPrompt) else record.fields
            common = set(fields) if common is None else common.intersection(fields)
    return common or set()


def entries(source: Source, method: Method, columns: Mapping[str, str]) -> Iterator[tuple[Record, Entry]]:
    """The rows that `method` can use. The others become errors in `source.findings`."""
    labelled = METHODS[method].data == "labelled"
    matcher = Columns(columns, labelled=labelled)
    stray_labels = StrayLabels()
    unused: set[str] = set()
    for record in records(source, matcher.known_fields):
        note = RowNotes(source.findings, record.place)
        try:
            parts = matcher.parts(flattened(record.fields))
            entry = read_entry(record, parts, method, note)
            if others := parts.unused():
                entry = with_row_marks(entry, parts, note, labelled=labelled)
                if not labelled:
                    stray_labels.check_row(record.place, entry, parts)
            if labelled and isinstance(entry, Conversation | Document):
                entry = with_label(entry, parts, note)
        except DataError as error:
            source.findings.error(record.place, str(error))
            continue
        # A grader sees every field, so a graded prompt leaves none unused.
        if others and not isinstance(entry, GradedPrompt | Excluded) and len(unused) < _MAX_UNUSED_FIELDS:
            unused.update(parts.unused())
        yield record, entry
    stray_labels.check_file(source.findings)
    if unused := {name for name in unused if normalize_name(name) not in _SETTINGS}:
        source.findings.warn(f"training does not use {listing(sorted(unused))}.")


def read_entry(record: Record, parts: Parts, method: Method, note: RowNotes) -> Entry:
    if METHODS[method].data == "prompts":
        return _graded_prompt(parts, record.fields, note)
    if METHODS[method].data == "pairs":
        return _preference(parts, note, scored_whole=METHODS[method].head != "logits")
    if _is_raw_text(parts):
        return Document(literal_text(parts.take("text"), "text", note), ends=not record.continues)
    return _conversation(parts, note, labelled=METHODS[method].data == "labelled")


def _is_raw_text(parts: Parts) -> bool:
    if "text" in parts.mapped:
        return True
    if "text" not in parts:
        return False
    others = {normalize_name(name) for name in parts.unused() if name not in parts.fields_of("label")}
    return not any(name in _TARGETS or name in PART_OF for name in others - {"text"})


def _conversation(parts: Parts, note: RowNotes, *, labelled: bool) -> Conversation:
    history, messages = read_history_and_messages(parts, note)
    if messages and "completion" in parts and ("messages" not in parts or not is_reply(messages[-1])):
        messages = _completed(history, messages, parts, note)
    elif "chosen" in parts and not any(map(is_reply, messages[-1:])):
        instead = (
            "give each reply a row of its own, with a label"
            if labelled
            else 'train on the better reply with columns {"completion": "chosen"}'
        )
        raise DataError(f"the row is a preference pair. Use the method {methods_for('pairs')}, or {instead}")
    elif "messages" not in parts:
        raise _unknown_layout(parts, "messages, or a prompt and a completion, or text alone", "completion")
    if not any(map(is_reply, messages)):
        raise DataError("the conversation has no assistant message, so there is nothing to learn")
    if not is_reply(messages[-1]):
        note("the messages after the last reply are not used")
    return with_tools(parts, with_system(parts, messages, note), note)


def _completed(
    history: list[ChatMessage], prompt: list[ChatMessage], parts: Parts, note: RowNotes
) -> list[ChatMessage]:
    """Replies inside the prompt carry no loss, but those of Alpaca's `history` do."""
    completion = as_messages(parts.take("completion"), "assistant", "completion", note)
    if reasoning := parts.take("reasoning"):
        completion[-1]["reasoning_content"] = reasoning_text(reasoning, note)
    if not is_reply(completion[0]) and prompt[-1] in completion:  # it repeats the prompt
        return completion
    return history + as_context(prompt) + completion


def _preference(parts: Parts, note: RowNotes, *, scored_whole: bool) -> Preference | Excluded:
    if "chosen" not in parts or "rejected" not in parts:
        if _is_feedback(parts):
            raise DataError(
                f"the row has one reply with a label, and not a pair. Use the method {methods_for('labelled')}"
            )
        raise _unknown_layout(parts, "a prompt with a chosen and a rejected reply", "chosen", "rejected")
    chosen = as_messages(parts.take("chosen"), "assistant", "chosen", note)
    rejected = as_messages(parts.take("rejected"), "assistant", "rejected", note)
    if not is_reply(chosen[0]):  # each side repeats the prompt
        prompt, chosen, rejected = split_messages(chosen, rejected)
        prompt = with_system(parts, prompt, note)
    elif not (prompt := read_prompt(parts, note)):
        if "weight" in chosen[0] or "weight" in rejected[0]:
            return _MASKED_PAIR
        prompt, chosen, rejected = split_texts(chosen[0]["content"], rejected[0]["content"], note)
        prompt = with_system(parts, prompt, note)
    elif is_reply(prompt[-1]):
        raise DataError("the prompt of a preference pair must not end with an assistant message")
    if not prompt or not all(is_reply(side[0]) and is_reply(side[-1]) for side in (chosen, rejected)):
        raise DataError("chosen and rejected must be assistant replies to one and the same prompt")
    for side in (chosen, rejected):
        compared = side[-1:] if scored_whole else filter(is_reply, side)  # a score is read at the last token
        if all("weight" in reply for reply in compared):
            return _MASKED_PAIR
    return Preference(
        with_tools(parts, prompt, note),
        link_tool_results(prompt + chosen)[len(prompt) :],
        link_tool_results(prompt + rejected)[len(prompt) :],
    )


def _is_feedback(parts: Parts) -> bool:
    labels = (value for name, value in parts.fields.items() if normalize_name(name) in LABEL_NAMES)
    has_one_reply = ("completion" in parts or "messages" in parts) and "rejected" not in parts
    return has_one_reply and any(as_flag(label) is not None for label in labels)


def _graded_prompt(parts: Parts, fields: dict[str, Any], note: RowNotes) -> GradedPrompt:
    messages = read_prompt(parts, note)
    while messages and is_reply(messages[-1]):
        note("the final assistant message is left out of the prompt, since the model writes its own")
        messages.pop()
    if not messages:
        raise _unknown_layout(parts, "messages or a prompt")
    prompt = with_tools(parts, messages, note)
    item = {**{normalize_name(name): value for name, value in fields.items()}, **fields}
    item["messages"] = prompt.messages  # in every layout, for a reward model to render in its own way
    return GradedPrompt(prompt, {**item, "tools": prompt.tools} if prompt.tools else item)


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
