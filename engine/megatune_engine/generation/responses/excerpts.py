"""Text that remembers where in a reply it came from, so that an answer can be traced to its tokens."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from transformers.utils.chat_parsing import ResponseParser


@dataclass(frozen=True)
class Excerpt:
    text: str
    offsets: Sequence[int]  # of each character, in the whole reply

    def __getitem__(self, part: slice) -> Self:
        return type(self)(self.text[part], self.offsets[part])

    @classmethod
    def joined(cls, parts: Iterable[Self], separator: str = "") -> Self:
        """Empty parts are left out. A separator has the offset of the character before it."""
        texts: list[str] = []
        offsets: list[int] = []
        for part in parts:
            if part.text:
                texts.append(part.text)
                offsets += offsets[-1:] * len(separator)
                offsets += part.offsets
        return cls(separator.join(texts), offsets)

    def without(self, spans: Iterable[tuple[int, int]]) -> Self:
        """The text outside `spans`, which must be in order and must not overlap."""
        kept, position = [], 0
        for start, end in spans:
            kept.append(self[position:start])
            position = end
        return self.joined([*kept, self[position:]])

    def without_matches(self, pattern: re.Pattern[str]) -> Self:
        return self.without(match.span() for match in pattern.finditer(self.text))

    def stripped(self) -> Self:
        return self[len(self.text) - len(self.text.lstrip()) : len(self.text.rstrip())]


class LocatingParser(ResponseParser):
    """transformers' events do not say where their text lies. This adds its `start` to each `region_chunk`."""

    def __init__(self, template: dict[str, Any], prefix: str, tools: list[dict[str, Any]] | None) -> None:
        super().__init__(template, prefix=prefix, tools=tools)
        self.reply_start = len(self._buffer)  # what it keeps of the prefix comes first

    def _accumulate(self, events: list[dict[str, Any]], text: str) -> None:
        count = len(events)
        super()._accumulate(events, text)
        if len(events) > count:
            events[-1]["start"] = self._pos
