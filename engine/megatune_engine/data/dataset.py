"""A file's examples, tokenized once and kept on disk."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, overload

import numpy as np

from megatune_engine.data.examples import Example, Row
from megatune_engine.data.fitting import Dropped
from megatune_engine.data.formats import open_source
from megatune_engine.data.layouts import entries
from megatune_engine.data.rendering import Renderer
from megatune_engine.data.tokenizing import tokenize
from megatune_engine.errors import CapacityError
from megatune_engine.reports import Progress, Reporter
from megatune_engine.spec import DataFile, Method

_HALF_CHARACTER = "\ufffd"


@dataclass
class DatasetSummary:
    sha256: str  # of the file
    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    truncated: int = 0  # examples that were kept, but lost trained tokens to max_seq_len
    dropped: int = 0
    longest_row: int = 0
    longest_example: int = 0  # the tokens of all its rows
    warnings: tuple[str, ...] = ()


class Dataset(Sequence[Example]):
    """In file order. The file behind it has no name, so it goes when the dataset or its process does."""

    def __init__(self, folder: Path, sha256: str) -> None:
        self.summary = DatasetSummary(sha256)
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._offsets = array("Q", [0])
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        number = range(len(self))[index]
        start, end = self._offsets[number : number + 2]
        rows, item = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return Example(tuple(_row_from_bytes(*row) for row in rows), item)

    def append(self, example: Example) -> None:
        rows = [(row.tokens.tobytes(), row.trained.tobytes()) for row in example.rows]
        try:
            written = self._file.write(pickle.dumps((rows, example.item)))
            self._file.flush()
        except OSError as error:
            raise CapacityError(f"The tokenized data cannot be written: {error.strerror}.") from error
        self._offsets.append(self._offsets[-1] + written)
        lengths = [len(row) for row in example.rows]
        summary = self.summary
        summary.examples += 1
        summary.tokens += sum(lengths)
        summary.trained_tokens += sum(int(np.count_nonzero(row.trained)) for row in example.rows)
        summary.longest_row = max(summary.longest_row, *lengths)
        summary.longest_example = max(summary.longest_example, sum(lengths))


def prepare(
    file: DataFile,
    *,
    method: Method,
    columns: Mapping[str, str],
    renderer: Renderer,
    max_seq_len: int,
    folder: Path,
    report: Reporter,
) -> Dataset:
    """Reports only progress: the caller decides how to tell of `summary.warnings`."""
    with file.path.open("rb") as stream:
        dataset = Dataset(folder, hashlib.file_digest(stream, "sha256").hexdigest())
    summary = dataset.summary
    with open_source(file) as source:
        findings = source.findings
        reported = 0
        report(Progress("tokenizing", reported, source.size))
        rows = entries(source, method, columns)
        outcomes = tokenize(
            rows, method=method, renderer=renderer, max_seq_len=max_seq_len, findings=findings
        )
        for place, outcome in outcomes:
            if isinstance(outcome, Dropped):
                summary.dropped += 1
                findings.note(place, f"dropped, because {outcome.reason}")
            else:
                dataset.append(outcome.example)
                if outcome.truncated:
                    summary.truncated += 1
                    findings.note(
                        place, f"cut at max_seq_len ({max_seq_len:,} tokens), with no end token added"
                    )
            if source.position != reported:
                reported = source.position
                report(Progress("tokenizing", reported, source.size))
        report(Progress("tokenizing", source.size, source.size))
    if not dataset:
        findings.fail(None, "\n".join(["every row was dropped.", *findings.warnings()]))
    if renderer.uses_default_template:
        findings.warn(
            "the model has no chat template, so it gets the default one, which is exported with it."
        )
    summary.warnings = findings.warnings()
    return dataset


def segments(example: Example, tokenizer: Any) -> list[dict[str, Any]]:
    """An example's text, row after row, in runs that carry loss or do not."""
    runs = []
    for row in example.rows:
        start, before = 0, 0
        for trained, run in groupby(row.trained.tolist()):
            end = start + len(list(run))
            # Decoded behind the run before it, since some tokenizers strip a space from the start. A
            # character whose bytes straddle the border goes to the later run.
            context = _decode(tokenizer, row.tokens[before:start]).rstrip(_HALF_CHARACTER)
            text = _decode(tokenizer, row.tokens[before:end])[len(context) :]
            runs.append(
                {"text": text.rstrip(_HALF_CHARACTER) if end < len(row) else text, "trained": trained}
            )
            start, before = end, start
    return runs


def _decode(tokenizer: Any, tokens: np.ndarray) -> str:
    return str(
        tokenizer.decode(tokens.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)
    )


def _row_from_bytes(tokens: bytes, trained: bytes) -> Row:
    return Row(np.frombuffer(tokens, dtype=np.int32).copy(), np.frombuffer(trained, dtype=np.bool_).copy())
