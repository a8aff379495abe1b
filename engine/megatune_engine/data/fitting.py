"""Fits an entry's rows into `max_seq_len`. A cut reply gets no end token, which would teach the model to stop early."""

from typing import Any, NamedTuple

import numpy as np

from megatune_engine.data.examples import Example, Row


class Kept(NamedTuple):
    example: Example
    truncated: bool = False


class Dropped(NamedTuple):
    reason: str


def fit_conversation(rows: list[Row], max_seq_len: int) -> Kept | Dropped:
    if not rows:
        return Dropped("no reply carries loss")
    kept = tuple(row for row in (_cut(row, max_seq_len) for row in rows) if row.trained.any())
    if not kept:
        return Dropped(_prompt_too_long(max_seq_len))
    return Kept(Example(kept), truncated=_loses_trained_tokens(rows, max_seq_len))


def fit_document(rows: list[Row], max_seq_len: int) -> Kept | Dropped:
    """Nothing is cut. A row starts on the last token of the one before, so each is predicted once."""
    (whole,) = rows
    windows = []
    for start in range(0, len(whole) - 1, max_seq_len - 1):
        tokens = whole.tokens[start : start + max_seq_len]
        windows.append(Row(tokens, np.arange(len(tokens)) > 0))
    return Kept(Example(tuple(windows))) if windows else Dropped("the text is empty")


def fit_pair(rows: list[Row], max_seq_len: int) -> Kept | Dropped:
    if not rows:
        return Dropped("a reply is empty")
    if np.array_equal(rows[0].tokens, rows[1].tokens):
        return Dropped("the two replies are the same")
    chosen, rejected = (_cut(row, max_seq_len) for row in rows)
    if not (chosen.trained.any() and rejected.trained.any()):
        return Dropped(_prompt_too_long(max_seq_len))
    if np.array_equal(chosen.tokens, rejected.tokens):
        return Dropped(f"the two replies are the same within max_seq_len ({max_seq_len:,} tokens)")
    return Kept(Example((chosen, rejected)), truncated=_loses_trained_tokens(rows, max_seq_len))


def fit_prompt(item: dict[str, Any], rows: list[Row], max_seq_len: int) -> Kept | Dropped:
    """A prompt is never cut, since that would change the question."""
    (row,) = rows
    return Kept(Example((row,), item)) if len(row) < max_seq_len else Dropped(_prompt_too_long(max_seq_len))


def _cut(row: Row, max_seq_len: int) -> Row:
    """A cut row ends on a trained token, as what follows the last one would be wasted work."""
    if len(row) <= max_seq_len:
        return row
    trained = np.flatnonzero(row.trained[:max_seq_len])
    end = trained[-1] + 1 if len(trained) else 0
    return Row(row.tokens[:end], row.trained[:end])


def _loses_trained_tokens(rows: list[Row], max_seq_len: int) -> bool:
    return any(len(row) > max_seq_len and row.trained[max_seq_len:].any() for row in rows)


def _prompt_too_long(max_seq_len: int) -> str:
    return f"the prompt leaves no room for a reply within max_seq_len ({max_seq_len:,} tokens)"
