"""Tokenizes a row piece by piece, so that no token straddles the border between a prompt and its reply."""

import re
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from megatune_engine.data.batching import batched_by_size
from megatune_engine.data.examples import Row

_NEVER_MERGES = "\ue000"  # a private-use character, which no vocabulary joins to its neighbour
_SLICE_CHARS = 2**16  # a tokenizer needs over 100 bytes of memory for each character that it holds
_WORD_GAP = re.compile(r"(?<=[^\W_]) (?=[^\W_])")
_LONGEST_ADDED_TOKEN = 128


class TextPiece(NamedTuple):
    """A stretch of a row that is tokenized by itself. `end` is the id of a token to put after it.

    `prefix` is tokenized ahead of `text` and then discarded, so that `text` gets the tokens that it has in mid-text.
    """

    text: str
    trained: bool
    prefix: str = ""
    end: int | None = None


Draft = list[TextPiece]
"""A row before it is tokenized."""


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self.added_token_pattern = any_of([token.content for token in added if token.content.strip()])
        self.special_token_pattern = any_of([token.content for token in added if token.special])
        self._prefix_lengths = {"": 0}
        # SentencePiece puts a space before the first word. In mid-text, a prefix takes that space instead.
        adds_space = tokenizer.convert_ids_to_tokens(self.encode("a")) != ["a"]
        self.mid_text_prefix = _NEVER_MERGES if adds_space else ""

    def encode(self, text: str) -> list[int]:
        return self._encode_all([text])[0]

    def prefix_for(self, prompt: str, reply: str) -> str:
        """An added token that ends the prompt is the reply's prefix, since SentencePiece may put a space after it."""
        if self.mid_text_prefix and not reply[:1].isspace():
            tail = prompt[-_LONGEST_ADDED_TOKEN:]
            for added_token in self.added_token_pattern.finditer(tail):
                prefix = tail[added_token.start() :]
                if not tail[added_token.end() :].strip() and self._prefix_length(prefix) == 1:
                    return prefix
        return self.mid_text_prefix

    def rows(self, drafts: list[Draft]) -> list[Row]:
        """Many at once, since the tokenizer spreads a batch over the cores."""
        sliced = [[part for piece in draft for part in self._slices(piece)] for draft in drafts]
        texts = list(dict.fromkeys(piece.prefix + piece.text for draft in sliced for piece in draft))
        encoded = {}
        for batch in batched_by_size(texts, len, 16 * _SLICE_CHARS):
            for text, tokens in zip(batch, self._encode_all(batch), strict=True):
                encoded[text] = array("i", tokens)  # a tenth of a list's memory
        return [self._row(draft, encoded) for draft in sliced]

    def _row(self, draft: Draft, encoded: dict[str, "array[int]"]) -> Row:
        tokens = array("i")
        trained = bytearray()
        for piece in draft:
            tokens += encoded[piece.prefix + piece.text][self._prefix_length(piece.prefix) :]
            if piece.end is not None:
                tokens.append(piece.end)
            trained += bytes([piece.trained]) * (len(tokens) - len(trained))
        if trained:
            trained[0] = False  # nothing predicts the first token
        return Row(np.array(tokens, dtype=np.int32), np.array(trained, dtype=np.bool_))

    def _slices(self, piece: TextPiece) -> Iterator[TextPiece]:
        """A long text is cut between two words, where tokenizers cut anyway."""
        start, prefix = 0, piece.prefix
        while len(piece.text) - start > 4 * _SLICE_CHARS:
            gap = _WORD_GAP.search(piece.text, start + _SLICE_CHARS, start + 4 * _SLICE_CHARS)
            stop = gap.start() if gap else start + 4 * _SLICE_CHARS
            yield TextPiece(piece.text[start:stop], piece.trained, prefix)
            start, prefix = stop, self.mid_text_prefix
        yield TextPiece(piece.text[start:], piece.trained, prefix, piece.end) if start else piece

    def _prefix_length(self, prefix: str) -> int:
        if prefix not in self._prefix_lengths:
            self._prefix_lengths[prefix] = len(self.encode(prefix))
        return self._prefix_lengths[prefix]

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        # The template writes any start token itself, and a second one would be a mistake.
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])


def any_of(texts: list[str]) -> re.Pattern[str]:
    """Matches the longest of `texts` that is at a position. With no texts, it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
