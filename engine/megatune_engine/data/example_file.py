"""Tokenized examples on disk. All training files of a job share one file, which holds each example once."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatune_engine.data.examples import Example, Row
from megatune_engine.errors import CapacityError


class SerializedExample(NamedTuple):
    """An example as bytes, with its counts, so that the process that writes the file need not decode it."""

    data: bytes
    tokens: int
    trained_tokens: int
    longest_row: int
    content_hash: int  # of the entry that it was made from
    label: int  # 1 if it is desirable, -1 if it is undesirable, and 0 if it has no label


def serialize(example: Example, content_hash: int) -> SerializedExample:
    rows = [(row.tokens.tobytes(), row.trained.tobytes()) for row in example.rows]
    lengths = [len(row) for row in example.rows]
    trained_tokens = sum(row.trained_tokens for row in example.rows)
    data = pickle.dumps((rows, example.item, example.desirable))
    label = {True: 1, False: -1, None: 0}[example.desirable]
    return SerializedExample(data, sum(lengths), trained_tokens, max(lengths), content_hash, label)


class ExampleFile:
    """A temporary file with no name, so even a killed job leaves nothing behind. Examples are numbered from 0."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._offsets = array("Q", [0])
        # One item for each example. `SerializedExample` says what they mean.
        self.tokens, self.trained_tokens, self.longest_rows = array("I"), array("I"), array("I")
        self.content_hashes, self.labels = array("Q"), array("b")
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, number: int) -> Example:
        start, end = self._offsets[number : number + 2]
        return _deserialize(os.pread(self._file.fileno(), end - start, start))

    def extend(self, examples: Sequence[SerializedExample]) -> None:
        try:
            self._file.write(b"".join(example.data for example in examples))
            self._file.flush()
        except OSError as error:
            raise CapacityError(f"The tokenized data cannot be written: {error.strerror}.") from error
        for example in examples:
            self._offsets.append(self._offsets[-1] + len(example.data))
            self.tokens.append(example.tokens)
            self.trained_tokens.append(example.trained_tokens)
            self.longest_rows.append(example.longest_row)
            self.content_hashes.append(example.content_hash)
            self.labels.append(example.label)


def _deserialize(data: bytes) -> Example:
    rows, item, desirable = pickle.loads(data)
    return Example(tuple(_row_from_bytes(tokens, trained) for tokens, trained in rows), item, desirable)


def _row_from_bytes(tokens: bytes, trained: bytes) -> Row:
    return Row(np.frombuffer(tokens, dtype=np.int32).copy(), np.frombuffer(trained, dtype=np.bool_).copy())
