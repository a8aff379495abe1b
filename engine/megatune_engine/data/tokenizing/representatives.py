"""Picks the few rows of a file that show whether a chat template can carry all of it."""

from collections.abc import Hashable, Iterator
from itertools import pairwise

from megatune_engine.data.entries import Conversation, Entry, GradedPrompt, Labelled, Preference
from megatune_engine.data.messages import ChatMessage


class SeenShapes:
    """A template refuses a message for its shape (its role and which fields it fills) or its place, rarely its text."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def is_new(self, entry: Entry) -> bool:
        """Whether `entry` has two shapes side by side that no earlier entry had."""
        known = len(self._seen)
        for conversation in _conversations(entry):
            start, end = ("start", bool(conversation.tools)), ("end",)
            self._seen.update(pairwise([start, *map(_shape, conversation.messages), end]))
        return len(self._seen) > known


def _shape(message: ChatMessage) -> Hashable:
    return message["role"], frozenset(name for name, value in message.items() if value)


def _conversations(entry: Entry) -> Iterator[Conversation]:
    match entry:
        case Conversation():
            yield entry
        case Labelled(content):
            yield from _conversations(content)
        case GradedPrompt(prompt):
            yield prompt
        case Preference(prompt, chosen, rejected):
            yield from (Conversation(prompt.messages + side, prompt.tools) for side in (chosen, rejected))
