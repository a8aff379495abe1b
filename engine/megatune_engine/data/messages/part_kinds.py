"""The kinds of content part, and how a list of parts is told from data that is meant as JSON."""

from typing import Any

from megatune_engine.data.fields.loss_marks import MARKS
from megatune_engine.data.fields.names import normalize_name
from megatune_engine.data.fields.objects import Fields, normalized
from megatune_engine.data.json_values import as_text

# OpenAI and Anthropic name a part's kind in `type`. Bedrock and Gemini use it as the part's one key.
TEXT = {"text", "input_text", "output_text", "refusal", "guard_content"}
REASONING = {"thinking", "reasoning", "reasoning_content"}
CALLS = {"tool_use", "tool_call", "function_call"}
RESULTS = {"tool_result", "tool_response", "function_response", "observation"}
MEDIA = {
    *("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url"),
    *("document", "file", "input_file", "inline_data", "file_data"),
}
NO_TEXT = {"cache_point", "cache_control", "signature", "thought_signature"}  # only for the provider's server

_KEYED_KINDS = REASONING | CALLS | RESULTS | MEDIA | {"cache_point", "guard_content"}
# What a part of Bedrock's or Gemini's has under its key. Data with the same key does not.
_PAYLOAD_FIELD = {
    "tool_use": "tool_use_id",
    "tool_result": "tool_use_id",
    "reasoning_content": "reasoning_text",
    "guard_content": "text",
    "cache_point": "type",
    "function_call": "args",
    "function_response": "response",
    "inline_data": "mime_type",
    "file_data": "file_uri",
}
_MEDIA_SOURCES = {"bytes", "s3location", "s3_location"}


def kind_of_part(fields: Fields) -> str:
    if "type" in fields:
        return normalize_name(as_text(fields["type"]))
    kinds = (name for name, value in fields.items() if name in _KEYED_KINDS and not isinstance(value, bool))
    return next(kinds, "text")


def holds_parts(value: Any, *, bare_text: bool) -> bool:
    """Whether a value that may be any JSON is one content part, or a list of them.

    `bare_text` says that {"text": ...} with no type is enough. In a reply or a tool's result it may be data.
    """
    parts = [normalized(entry) for entry in (value if isinstance(value, list) else [value])]
    found = False
    for fields in parts:
        is_bare = fields.keys() == {"text"}
        if _is_part(fields) or (is_bare and bare_text):
            found = True
        elif not (is_bare or kind_of_part(fields) in MEDIA):  # beside a certain part, these are parts too
            return False
    return found


def has_reasoning_or_calls(value: Any) -> bool:
    entries = value if isinstance(value, list) else [value]
    return any(kind_of_part(normalized(entry)) in REASONING | CALLS for entry in entries)


def _is_part(fields: Fields) -> bool:
    """Data has keys such as `reasoning` and types such as "file" too, so the rest must fit as well."""
    kind = kind_of_part(fields)
    if "type" in fields:
        if kind in MEDIA:
            return "data" in normalized(fields.get("source")) or fields.keys() == {"type", kind}
        is_only_value = fields.keys() - MARKS == {"type", "value"}
        if kind in TEXT | REASONING:
            return is_only_value or "text" in fields or kind in fields
        return kind in CALLS | RESULTS and (is_only_value or "input" in fields or "tool_use_id" in fields)
    if kind == "text":
        return fields.keys() - NO_TEXT == {"text", "thought"} and isinstance(fields["thought"], bool)
    if fields.keys() - NO_TEXT - {kind}:
        return False
    payload = normalized(fields[kind])
    if kind in _PAYLOAD_FIELD:
        return _PAYLOAD_FIELD[kind] in payload
    return kind in MEDIA and not _MEDIA_SOURCES.isdisjoint(normalized(payload.get("source")))
