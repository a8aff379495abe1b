"""Tokenized examples on disk. A job's files share one, however many they are and however often they repeat."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from pathlib import Path

from megatune_engine.data.examples import Example
from megatune_engine.data.packing import PackedExample, unpack
from megatune_engine.errors import CapacityError


class ExampleFile:
    """It has no name, so it goes when this object or its process does. Examples are numbered as they come."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._offsets = array("Q", [0])
        # Of each example, as in `PackedExample`.
        self.tokens, self.trained_tokens, self.longest_rows = array("I"), array("I"), array("I")
        self.content_hashes, self.labels = array("Q"), array("b")
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, number: int) -> Example:
        start, end = self._offsets[number : number + 2]
        return unpack(os.pread(self._file.fileno(), end - start, start))

    def extend(self, examples: Sequence[PackedExample]) -> None:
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
