"""The log-probabilities of an answer's tokens, in the shape that OpenAI's chat API gives them."""

import bisect
import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from megatune_engine.generation.requests import Reply

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot carry
_BROKEN = "\N{REPLACEMENT CHARACTER}"
# A vocabulary spells part of a character in one of two ways: SentencePiece's <0xE7>, or GPT-2's letter for each byte.
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._size = tokenizer, len(tokenizer)
        self._bytes: dict[int, bytes] = {}

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def bytes_of(self, token: int) -> bytes:
        """Empty for the rows that pad a model's head beyond its tokenizer."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token) if token < self._size else b""
        return self._bytes[token]

    def entry(self, token: int, log_prob: float) -> dict[str, Any]:
        spelled = self.bytes_of(token)
        return {
            "token": spelled.decode(errors="backslashreplace"),
            "logprob": log_prob if log_prob > _LOWEST else _LOWEST,
            "bytes": list(spelled) or None,
        }

    def _spell(self, token: int) -> bytes:
        # Some tokenizers drop the space that begins a text, so the token is decoded after a word.
        word = self._tokenizer.encode("a", add_special_tokens=False)
        text = self.decode([*word, token]).removeprefix(self.decode(word))
        if _BROKEN in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if fallback := _FALLBACK_BYTE.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if _BYTE_OF_LETTER.keys() >= set(piece):
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()


class AnswerLogprobs:
    """Follows one reply, and gives each token's entry once: with the first character that it has in the answer."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # For each token, the offset of its first character, and whether an earlier token began that character.
        self._starts: list[tuple[int, bool]] = []
        self._next = 0  # every token before it has been given, or is no part of the answer

    def of(self, reply: Reply, offsets: Sequence[int]) -> list[dict[str, Any]]:
        """The entries for the answer's new characters, which lie at `offsets` in the reply's whole text."""
        tokens = reply.written
        for position in range(len(self._starts), len(tokens)):
            self._starts.append(self._start_of(tokens[position], after=tokens[:position]))
        positions: list[int] = []
        for offset in offsets:
            first = bisect.bisect(self._starts, (offset, False)) - 1
            end = bisect.bisect(self._starts, (offset, True))
            positions += range(max(first, self._next), end)
            self._next = max(self._next, end)
        return [self._entry(reply, position) for position in positions]

    def _start_of(self, token: int, after: Sequence[int]) -> tuple[int, bool]:
        before, spelled = self._vocabulary.decode(after), self._vocabulary.bytes_of(token)
        if not (before.endswith(_BROKEN) and b"\x80" <= spelled < b"\xc0"):  # UTF-8's continuation bytes
            return len(before), False
        return max(len(before.rstrip(_BROKEN)), self._starts[-1][0]), True

    def _entry(self, reply: Reply, position: int) -> dict[str, Any]:
        prediction, entry = reply.predictions[position], self._vocabulary.entry
        likeliest = [entry(token, log_prob) for token, log_prob in prediction.likeliest]
        return entry(reply.tokens[position], prediction.log_prob) | {"top_logprobs": likeliest}
