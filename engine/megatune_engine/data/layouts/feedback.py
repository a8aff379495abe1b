"""Thumbs up and thumbs down: a row in any supervised layout, with a label that says whether its reply is good."""

from typing import Any

from megatune_engine.data.entries import Conversation, Document, Labelled
from megatune_engine.data.fields.flags import as_flag
from megatune_engine.data.fields.loss_marks import quoted
from megatune_engine.data.fields.names import normalize_name
from megatune_engine.data.fields.objects import is_blank
from megatune_engine.data.findings import Note, excerpt
from megatune_engine.data.layouts.columns import Parts, listing
from megatune_engine.data.messages import as_context, is_reply
from megatune_engine.errors import DataError

_UP = ("desirable", "good", "positive", "up", "thumbs_up", "👍")
_DOWN = ("undesirable", "bad", "negative", "down", "thumbs_down", "👎")
_WORDS = {**dict.fromkeys(_UP, True), **dict.fromkeys(_DOWN, False)}
_EMOJI_MODIFIERS = "\ufe0f\U0001f3fb\U0001f3fc\U0001f3fd\U0001f3fe\U0001f3ff"
_LONGEST_WORD = 40
_MAP_IT = 'name it with columns, as in {"label": "FIELD"}'


def with_label(content: Conversation | Document, parts: Parts, note: Note) -> Labelled:
    desirable = _take_label(parts)
    return Labelled(_last_turn(content, note) if isinstance(content, Conversation) else content, desirable)


def _take_label(parts: Parts) -> bool:
    """Every field that could be the label must say the same."""
    for name in parts.fields_of("label"):
        parts.mark_used(name)
    fields = {
        name: parts.fields[name] for name in parts.fields_of("label") if not is_blank(parts.fields[name])
    }
    if not fields:
        filled = [name for name, value in parts.fields.items() if not is_blank(value)]
        raise DataError(
            f"the row has no label, only {listing(filled)}. Give it a label of true for a good reply or false "
            f"for a bad one. If another field holds that, {_MAP_IT}"
        )
    said = {}  # desirable or not: the field that says so
    for name, value in fields.items():
        true_is_bad = parts.maps_undesirable or normalize_name(name) in ("undesirable", "is_undesirable")
        if (desirable := _is_desirable(value, true_is_bad)) is None:
            first, second = ("bad", "good") if true_is_bad else ("good", "bad")
            raise DataError(
                f"{excerpt(name)} must be true for a {first} reply or false for a {second} one, not {excerpt(value)}. "
                f"If another field holds the label, {_MAP_IT}"
            )
        said[desirable] = name
        # A ClassLabel column numbers its classes in any order, so 0 may be "good".
        if (by_name := _is_desirable(parts.fields.get(f"{name}_name"), true_is_bad)) is not None:
            said[by_name] = f"{name}_name"
            parts.mark_used(f"{name}_name")
    if len(said) > 1:
        good, bad = (quoted(said[side], parts.fields[said[side]]) for side in (True, False))
        raise DataError(f"{good} and {bad} contradict each other. To choose the right field, {_MAP_IT}")
    return next(iter(said))


def _is_desirable(value: Any, true_is_bad: bool) -> bool | None:
    if (flag := as_flag(value)) is not None:
        return flag != true_is_bad
    if isinstance(value, str) and len(value) <= _LONGEST_WORD:
        return _WORDS.get(normalize_name(value).rstrip(_EMOJI_MODIFIERS))
    return None


def _last_turn(conversation: Conversation, note: Note) -> Conversation:
    """A label is about the answer to the last question, with its tool calls. Earlier replies become context."""
    messages = conversation.messages
    last_reply = max(at for at, message in enumerate(messages) if is_reply(message))
    question = max((at for at in range(last_reply) if messages[at]["role"] == "user"), default=0)
    context = as_context(messages[:question])
    if context != messages[:question]:
        note("the label is taken to be about the last turn, so earlier replies carry no loss")
    return Conversation(context + messages[question:], conversation.tools)
