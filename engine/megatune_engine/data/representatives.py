"""Picks the few rows of a file that show whether a chat template can carry all of it."""

from collections.abc import Hashable, Iterator
from itertools import pairwise

from megatune_engine.data.entries import Conversation, Entry, GradedPrompt, Labelled, Preference


class Novelty:
    """A template objects to a kind of message, or to its place, and hardly ever to its text."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def is_new(self, entry: Entry) -> bool:
        """Whether `entry` has a kind of message, or a pair of them, that no earlier one had."""
        known = len(self._seen)
        for conversation in _conversations(entry):
            kinds = [
                (message["role"], *sorted(filter(message.get, message))) for message in conversation.messages
            ]
            self._seen.update(pairwise([bool(conversation.tools), *kinds, None]))
        return len(self._seen) > known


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
