"""The examples that a job trains or validates on. They are tokenized once, and kept on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from megatune_engine.data.corpus import Corpus, CorpusFile
from megatune_engine.data.examples import Example

_HALF_CHARACTER = "\ufffd"


@dataclass
class DatasetSummary:
    sha256: str  # of the files
    # An example counts each time that it is repeated.
    examples: int
    tokens: int
    trained_tokens: int
    desirable: int  # examples with that label
    undesirable: int
    passed_over: int  # rows that a sample leaves out
    longest_row: int
    longest_example: int  # the tokens of all its rows
    # These count the files' rows: each one once, whether it is repeated or held out.
    truncated: int  # examples that were kept, but lost trained tokens to max_seq_len
    dropped: int
    warnings: tuple[str, ...]


class Dataset(Sequence[Example]):
    """The examples of `corpus` that `numbers` lists, in that order. A repeated example is stored only once."""

    def __init__(self, corpus: Corpus, numbers: NDArray[np.int64], passed_over: int) -> None:
        self._corpus, self._numbers = corpus, numbers
        examples = corpus.examples
        tokens, labels = np.asarray(examples.tokens)[numbers], np.asarray(examples.labels)[numbers]
        self.summary = DatasetSummary(
            sha256=corpus.sha256,
            examples=len(numbers),
            tokens=int(tokens.sum()),
            trained_tokens=int(np.asarray(examples.trained_tokens)[numbers].sum()),
            desirable=int((labels > 0).sum()),
            undesirable=int((labels < 0).sum()),
            passed_over=passed_over,
            longest_row=int(np.asarray(examples.longest_rows)[numbers].max(initial=0)),
            longest_example=int(tokens.max(initial=0)),
            truncated=sum(file.truncated for file in corpus.files),
            dropped=sum(file.dropped for file in corpus.files),
            warnings=corpus.warnings(),
        )

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._corpus.examples.read(int(self._numbers[index]))

    def distinct(self) -> Iterator[Example]:
        """In file order, and without the repeats."""
        return (example for _, examples in self.by_file() for _, example in examples)

    def by_file(self) -> Iterator[tuple[CorpusFile, Iterator[tuple[int, Example]]]]:
        """Each file with its distinct examples here, and their numbers in that file, which count from 1."""
        is_listed = np.zeros(len(self._corpus.examples), np.bool_)
        is_listed[self._numbers] = True

        def examples_of(start: int, end: int) -> Iterator[tuple[int, Example]]:
            for offset in map(int, np.flatnonzero(is_listed[start:end])):
                yield offset + 1, self._corpus.examples.read(start + offset)

        start = 0
        for file in self._corpus.files:
            yield file, examples_of(start, start + file.examples)
            start += file.examples


def whole_dataset(corpus: Corpus) -> Dataset:
    """Each example once, with none held out."""
    return Dataset(corpus, np.arange(len(corpus.examples)), sum(file.passed_over for file in corpus.files))


def segments(example: Example, tokenizer: Any) -> list[dict[str, Any]]:
    """An example's text, row after row, in runs that carry loss or do not."""
    runs = []
    for index, row in enumerate(example.rows):
        start, before = 0, 0
        for trained, run in groupby(row.trained.tolist()):
            end = start + len(list(run))
            # Some tokenizers strip a leading space, so each run is decoded together with the one before it.
            # A character whose bytes straddle the border goes to the later run.
            context = _decode(tokenizer, row.tokens[before:start]).rstrip(_HALF_CHARACTER)
            text = _decode(tokenizer, row.tokens[before:end])[len(context) :]
            if end < len(row):
                text = text.rstrip(_HALF_CHARACTER)
            runs.append({"text": text, "trained": trained, "row": index})
            start, before = end, start
    return runs


def _decode(tokenizer: Any, tokens: np.ndarray) -> str:
    return str(
        tokenizer.decode(tokens.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)
    )
