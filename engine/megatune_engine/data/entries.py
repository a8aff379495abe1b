"""What a row means, whatever its layout, before any model is involved."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from megatune_engine.data.messages import ChatMessage, Tool


@dataclass(frozen=True)
class Conversation:
    messages: list[ChatMessage]
    tools: list[Tool] | None = None


@dataclass(frozen=True)
class Document:
    text: str
    ends: bool = True  # false for a passage that stops in mid-text


@dataclass(frozen=True)
class Labelled:
    """A reply or a text that is labelled good or bad, as KTO takes it."""

    content: Conversation | Document
    desirable: bool


@dataclass(frozen=True)
class Preference:
    prompt: Conversation
    chosen: list[ChatMessage]
    rejected: list[ChatMessage]


@dataclass(frozen=True)
class GradedPrompt:
    """A prompt to sample replies for, and the source row, for the grader."""

    prompt: Conversation
    item: dict[str, Any]


@dataclass(frozen=True)
class Excluded:
    """A row that the file itself marks as not to be learned."""

    reason: str


Entry = Conversation | Document | Labelled | Preference | GradedPrompt | Excluded


def content_hash(entry: Entry) -> int:
    """Equal for rows with the same content, in any format or layout.

    It decides which rows `validation_split` holds out, so changing it would change the data of a paused job.
    """
    if isinstance(entry, Labelled):  # one reply that two people judged stays on one side of the split
        return content_hash(entry.content)
    content = entry.prompt if isinstance(entry, GradedPrompt) else entry  # an item may hold the row's id
    text = json.dumps(content, default=_set_fields, sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _set_fields(entry: object) -> dict[str, Any]:
    return {name: value for name, value in vars(entry).items() if value is not None}
