"""Adds a job's own tokens to a tokenizer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from megatune_engine.errors import ConfigError


@dataclass(frozen=True)
class NewToken:
    text: str
    id: int
    pieces: tuple[int, ...]  # the tokens that its text was before
    special: bool = False  # then servers leave it out of a reply's text


def find_new_tokens(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> tuple[NewToken, ...]:
    """Those of `texts` that are not tokens yet, each with the next free id."""
    if not isinstance(tokenizer, TokenizersBackend):
        raise ConfigError(
            f"This model's tokenizer, {type(tokenizer).__name__}, cannot be saved with more tokens. Leave out "
            "new_tokens, or use a copy of the model that has a tokenizer.json.",
            param="new_tokens",
        )
    vocabulary = tokenizer.get_vocab()
    first_id, unknown = max(vocabulary.values()) + 1, tokenizer.unk_token_id
    found: list[NewToken] = []
    for text, pieces in zip(texts, _encode(tokenizer, texts), strict=True):
        if text not in vocabulary and (len(pieces) != 1 or pieces == [unknown]):
            found.append(NewToken(text, first_id + len(found), tuple(pieces)))
    return tuple(found)


def add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: Collection[NewToken]) -> None:
    """Refuses a token that would not be read and written as it is spelled."""
    tokenizer.add_tokens([AddedToken(each.text, special=each.special, normalized=False) for each in tokens])
    for token, ids in zip(tokens, _encode(tokenizer, [each.text for each in tokens]), strict=True):
        written = tokenizer.decode([token.id], clean_up_tokenization_spaces=False)
        # A byte-level decoder takes each letter of Latin-1 for one byte, even in an added token.
        if ids != [token.id] or str(written).strip() != token.text.strip():
            raise ConfigError(
                f"new_tokens holds {token.text!r}, which this model's tokenizer cannot keep as one token: it "
                f"would come back as {written!r}. Spell it another way, or leave it out.",
                param="new_tokens",
            )


def _encode(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    return list(tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"])
