"""Tokenized data, in the one form that every method trains on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Row:
    """One sequence. `trained[i]` says that predicting `tokens[i]` carries loss, so `trained[0]` is false."""

    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.trained))


@dataclass(frozen=True)
class Example:
    """What one row of the user's file became; `batch_size` counts these.

    By the kind of data that the method takes:

    - demonstrations: one row, or several where the template rewrites history or a document is long.
    - labelled: the same, and in `desirable` the label.
    - pairs: the chosen row, then the rejected one.
    - prompts: the prompt, ready for a reply, and in `item` the source row's fields for the grader.
    """

    rows: tuple[Row, ...]
    item: dict[str, Any] | None = None
    desirable: bool | None = None
