"""The preference rows of OpenAI, Bedrock and Gemini, flattened into messages, `chosen` and `rejected`."""

from typing import Any

from megatune_engine.data.fields.flags import as_bit
from megatune_engine.data.fields.names import normalize_name
from megatune_engine.data.fields.objects import Fields, decoded, listed, named, normalized, take
from megatune_engine.data.findings import excerpt
from megatune_engine.data.messages.form import role_named
from megatune_engine.errors import DataError

_PREFERENCE_LABELS = {"preferred": True, "non_preferred": False}


def flattened(row: Fields) -> Fields:
    """A provider's preference row as `messages`, `chosen` and `rejected`. Any other row is returned as it is."""
    for name, value in row.items():
        normal = normalize_name(name)
        if normal == "input" and "messages" in normalized(_cell(value, '"messages"')):
            if isinstance(value, dict) or "preferred_output" in normalized(row):  # else it is the user's text
                return _replaced(row, name, decoded(value))
        elif normal == "messages" and _has_candidates(messages := _cell(value, '"candidates"')):
            return _replaced(row, name, {name: messages[:-1], **_bedrock_pair(messages[-1])})
        elif normal == "completions" and value and "contents" in normalized(row):
            completions = _cell(value, '"completion"')
            if isinstance(completions, list) and "completion" in normalized(next(iter(completions), None)):
                return _replaced(row, name, _gemini_pair(completions))
    return row


def _cell(value: Any, key: str) -> Any:
    """Decodes a table's cell only if it holds the key, since most do not."""
    return decoded(value) if isinstance(value, str) and key in value else value


def _replaced(row: Fields, name: str, fields: Fields) -> Fields:
    return {**{key: value for key, value in row.items() if key != name}, **fields}


def _has_candidates(messages: Any) -> bool:
    if not (isinstance(messages, list) and messages and isinstance(last := messages[-1], dict)):
        return False
    return last.get("content") is None and "candidates" in normalized(last)


def _bedrock_pair(message: Any) -> Fields:
    shared = named(message, "the last message")
    replies = []
    for candidate in listed(shared.pop("candidates"), "candidates"):
        reply = {"role": "assistant", **shared, **named(candidate, "a candidate")}
        label = normalize_name(str(take(reply, "preference_label")))
        replies.append((_PREFERENCE_LABELS.get(label), reply))
    return _pair(
        replies, 'candidates must be two: one whose preferenceLabel is "preferred", and one "non-preferred"'
    )


def _gemini_pair(completions: list[Any]) -> Fields:
    replies = []
    for completion in completions:
        fields = named(completion, "each of completions")
        is_preferred = as_bit(take(fields, "score"))
        reply = named(take(fields, "completion"), "a completion")
        replies.append((is_preferred, {"role": "model", **fields, **reply}))
    return _pair(replies, "completions must be two: one whose score is 1, and one whose score is 0")


def _pair(replies: list[tuple[bool | None, Fields]], rule: str) -> Fields:
    by_preference = dict(replies)
    if len(replies) != 2 or by_preference.keys() != {True, False}:
        raise DataError(rule)
    for _, reply in replies:
        if role_named(reply["role"]) != "assistant":
            raise DataError(f"a reply of the pair has the role {excerpt(reply['role'])}, not the assistant's")
    return {"chosen": [by_preference[True]], "rejected": [by_preference[False]]}
