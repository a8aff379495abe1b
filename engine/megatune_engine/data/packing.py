"""An example as the bytes that a dataset keeps on disk."""

import pickle
from typing import NamedTuple

import numpy as np

from megatune_engine.data.examples import Example, Row


class PackedExample(NamedTuple):
    """It comes with its counts, so that the one process that writes the dataset need not unpack it."""

    data: bytes
    tokens: int
    trained_tokens: int
    longest_row: int
    content_hash: int  # of the entry that it was made from
    label: int  # 1 if it is desirable, -1 if it is undesirable, and 0 if it has no label


def pack(example: Example, content_hash: int) -> PackedExample:
    rows = [(row.tokens.tobytes(), row.trained.tobytes()) for row in example.rows]
    lengths = [len(row) for row in example.rows]
    trained_tokens = sum(int(np.count_nonzero(row.trained)) for row in example.rows)
    data = pickle.dumps((rows, example.item, example.desirable))
    label = {True: 1, False: -1, None: 0}[example.desirable]
    return PackedExample(data, sum(lengths), trained_tokens, max(lengths), content_hash, label)


def unpack(data: bytes) -> Example:
    rows, item, desirable = pickle.loads(data)
    return Example(tuple(_row_from_bytes(*row) for row in rows), item, desirable)


def _row_from_bytes(tokens: bytes, trained: bytes) -> Row:
    return Row(np.frombuffer(tokens, dtype=np.int32).copy(), np.frombuffer(trained, dtype=np.bool_).copy())
