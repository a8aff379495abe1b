"""A file's examples, tokenized once and kept on disk."""

import hashlib
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, overload

import numpy as np

from megatune_engine.data.entries import Entry
from megatune_engine.data.entry_batches import entry_batches
from megatune_engine.data.examples import Example
from megatune_engine.data.findings import Findings
from megatune_engine.data.formats import Record, open_source
from megatune_engine.data.layouts import entries
from megatune_engine.data.packing import unpack
from megatune_engine.data.parallel import tokenize_batches
from megatune_engine.data.rendering import Renderer
from megatune_engine.data.representatives import Novelty
from megatune_engine.data.tokenizing import TokenizedBatch, tokenize
from megatune_engine.errors import CapacityError
from megatune_engine.reports import Progress, Reporter
from megatune_engine.spec import DataFile, Method

_HALF_CHARACTER = "\ufffd"
_SAMPLED_EXAMPLES = 100


@dataclass
class DatasetSummary:
    sha256: str  # of the file
    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    truncated: int = 0  # examples that were kept, but lost trained tokens to max_seq_len
    dropped: int = 0
    passed_over: int = 0  # rows that a sample leaves out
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
        return unpack(os.pread(self._file.fileno(), end - start, start))

    def extend(self, batch: TokenizedBatch) -> None:
        try:
            self._file.write(b"".join(example.data for example in batch.examples))
            self._file.flush()
        except OSError as error:
            raise CapacityError(f"The tokenized data cannot be written: {error.strerror}.") from error
        summary = self.summary
        summary.examples += len(batch.examples)
        summary.truncated += batch.truncated
        summary.dropped += batch.dropped
        for example in batch.examples:
            self._offsets.append(self._offsets[-1] + len(example.data))
            summary.tokens += example.tokens
            summary.trained_tokens += example.trained_tokens
            summary.longest_row = max(summary.longest_row, example.longest_row)
            summary.longest_example = max(summary.longest_example, example.tokens)


def prepare(
    file: DataFile,
    *,
    method: Method,
    columns: Mapping[str, str],
    renderer: Renderer,
    max_seq_len: int,
    folder: Path,
    report: Reporter,
    cores: int = 1,
    sampled: bool = False,
) -> Dataset:
    """The result is the same for any number of `cores`. The caller decides how to tell of `summary.warnings`.

    If `sampled`, it holds the first examples, and of the later ones only those that are of a new kind.
    """
    with file.path.open("rb") as stream:
        dataset = Dataset(folder, hashlib.file_digest(stream, "sha256").hexdigest())
    # Apart from the source's, which run ahead by an amount that depends on the cores.
    findings = Findings(file.name)
    with open_source(file) as source:
        report(Progress("tokenizing", 0, source.size))
        rows = entries(source, method, columns)
        results = tokenize_batches(
            partial(tokenize, method=method, renderer=renderer, max_seq_len=max_seq_len),
            entry_batches(_sample(rows, dataset) if sampled else rows, source),
            cores,
            report,
        )
        with closing(results):
            for batch, tokenized in results:
                for fault in tokenized.faults:
                    findings.add(fault)
                if batch.error:
                    raise batch.error
                for place, remark in tokenized.notes:
                    findings.note(place, remark)
                dataset.extend(tokenized)
                report(Progress("tokenizing", batch.position, source.size))
        findings.raise_errors()
        report(Progress("tokenizing", source.size, source.size))
    if not dataset:
        warnings = source.findings.warnings() + findings.warnings()
        findings.fail(None, "\n".join(["every row was dropped.", *warnings]))
    if renderer.uses_default_template:
        source.findings.warn(
            "the model has no chat template, so it gets the default one, which is exported with it."
        )
    dataset.summary.warnings = source.findings.warnings() + findings.warnings()
    return dataset


def _sample(rows: Iterable[tuple[Record, Entry]], dataset: Dataset) -> Iterator[tuple[Record, Entry]]:
    novelty = Novelty()
    for record, entry in rows:
        if novelty.is_new(entry) or len(dataset) < _SAMPLED_EXAMPLES:
            yield record, entry
        else:
            dataset.summary.passed_over += 1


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
