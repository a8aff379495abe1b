"""Keeps the text of a special token from becoming that token.

A tokenizer reads "<|im_end|>" as one token wherever it stands, so a message could end its own turn or speak as
another role. Tokenized in two parts, "<" and "|im_end|>", it is ordinary text.
"""

import re
from collections.abc import Iterable
from itertools import pairwise

from megatune_engine.data.rendering.encoder import Draft, Encoder, TextPiece, any_of

_BREAK = "\ufdd0"  # a noncharacter, which passes through a chat template unchanged


class Speller:
    """Spells out `tokens`, each given as its text. A token of one character cannot be split, and stays a token."""

    def __init__(self, encoder: Encoder, tokens: Iterable[str]) -> None:
        self._encoder = encoder
        splittable = [token for token in tokens if len(token) > 1 and token.strip()]
        # A lookahead, so that a token is also found inside another one.
        self._token_start = re.compile(f"(?={any_of(splittable).pattern})")

    def split(self, text: str) -> list[str]:
        """The parts to tokenize separately: `text`, cut after the first character of each token."""
        cuts = [found.start() + 1 for found in self._token_start.finditer(text)]
        return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]

    def with_breaks(self, text: str) -> str:
        """For text that has yet to go through the chat template. Give what the template returns to `draft`."""
        return _BREAK.join(self.split(text))

    def draft(self, rendered: str, prefix: str = "") -> Draft:
        """Pieces that carry no loss, cut at the breaks. `prefix` is that of the first, as in `TextPiece`."""
        first, *others = rendered.split(_BREAK)
        later = [TextPiece(text, trained=False, prefix=self._encoder.mid_text_prefix) for text in others]
        return [TextPiece(first, trained=False, prefix=prefix), *later]
