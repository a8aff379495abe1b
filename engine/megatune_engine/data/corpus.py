"""Tokenizes one file or many, as one stream: one file is open at a time, and all share the helper processes."""

import hashlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from megatune_engine.data.entries import Entry
from megatune_engine.data.example_file import ExampleFile
from megatune_engine.data.findings import Findings, blame_file, warnings_of
from megatune_engine.data.formats import Record, Source
from megatune_engine.data.layouts import entries
from megatune_engine.data.rendering import Renderer
from megatune_engine.data.tokenizing.entry_batches import EntryBatch, entry_batches
from megatune_engine.data.tokenizing.parallel import tokenize_batches
from megatune_engine.data.tokenizing.pipeline import TokenizedBatch, tokenize
from megatune_engine.data.tokenizing.representatives import SeenShapes
from megatune_engine.errors import EngineError
from megatune_engine.reports import Progress, Reporter
from megatune_engine.spec import DataFile, Method

_SAMPLED_EXAMPLES = 100


class CorpusFile:
    """A file of a job, and what became of its rows. `param` is the job's field that names it."""

    def __init__(self, file: DataFile, columns: Mapping[str, str], param: str | None = None) -> None:
        self.file, self.columns, self.param = file, columns, param
        self.sha256 = ""
        self.examples = self.truncated = self.dropped = 0
        self.passed_over = 0  # rows that a `sampled` reading did not tokenize
        # Reading runs ahead of tokenizing, so in one `Findings` their order would depend on the number of cores.
        self.of_reading, self.of_tokenizing = Findings(file.name), Findings(file.name)


@dataclass(frozen=True)
class Corpus:
    files: Sequence[CorpusFile]
    examples: ExampleFile  # those of each file in turn

    @property
    def sha256(self) -> str:
        """The file's checksum. For several files, the checksum of their checksums, written one a line."""
        if len(self.files) == 1:
            return self.files[0].sha256
        return hashlib.sha256("".join(f"{file.sha256}\n" for file in self.files).encode()).hexdigest()

    def warnings(self) -> tuple[str, ...]:
        of_reading = warnings_of([file.of_reading for file in self.files])
        return of_reading + warnings_of([file.of_tokenizing for file in self.files])


def read_corpus(
    files: Sequence[CorpusFile],
    *,
    method: Method,
    renderer: Renderer,
    max_seq_len: int,
    folder: Path,
    report: Reporter,
    cores: int,
    sampled: bool,
) -> Corpus:
    """The result is the same for any number of `cores`.

    `sampled` is for a quick check: it tokenizes the first rows, and then only those with a new kind of message.
    """
    corpus = Corpus(files, ExampleFile(folder))
    sizes = [file.file.path.stat().st_size for file in files]
    total, done = sum(sizes), 0
    report(Progress("tokenizing", 0, total))
    batches = _batches(corpus, method, sampled)
    work = partial(tokenize, method=method, renderer=renderer, max_seq_len=max_seq_len)
    with closing(batches), closing(tokenize_batches(work, batches, cores, report)) as results:
        for batch, tokenized in results:
            _add(corpus, batch, tokenized)
            done += sizes[batch.file] if batch.is_last else 0
            report(Progress("tokenizing", done + batch.position, total))
    if not corpus.examples:
        name = files[0].file.name if len(files) == 1 else f"All {len(files):,} files"
        with _blaming(files[0]):
            Findings(name).fail(None, "\n".join(["every row was dropped.", *corpus.warnings()]))
    for file in files:
        if not (file.examples or file.passed_over):
            file.of_tokenizing.warn("every row was dropped.")
    if renderer.uses_default_template:
        files[0].of_reading.warn(
            "the model has no chat template, so it gets the default one, which is exported with it."
        )
    return corpus


def _batches(corpus: Corpus, method: Method, sampled: bool) -> Generator[EntryBatch, None, None]:
    seen = SeenShapes()

    def sample(rows: Iterable[tuple[Record, Entry]], file: CorpusFile) -> Iterator[tuple[Record, Entry]]:
        for record, entry in rows:
            if seen.is_new(entry) or len(corpus.examples) < _SAMPLED_EXAMPLES:
                yield record, entry
            else:
                file.passed_over += 1

    for index, file in enumerate(corpus.files):
        with _blaming(file), file.file.path.open("rb") as stream:
            file.sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
            source = Source(file.file, stream, file.of_reading)
            rows = entries(source, method, file.columns)
            yield from entry_batches(sample(rows, file) if sampled else rows, source, index)


def _add(corpus: Corpus, batch: EntryBatch, tokenized: TokenizedBatch) -> None:
    file = corpus.files[batch.file]
    with _blaming(file):
        for fault in tokenized.faults:
            file.of_tokenizing.add(fault)
        if batch.error:
            raise batch.error
        if batch.is_last:
            file.of_tokenizing.raise_errors()
    for place, remark in tokenized.notes:
        file.of_tokenizing.note(place, remark)
    corpus.examples.extend(tokenized.examples)
    file.examples += len(tokenized.examples)
    file.truncated += tokenized.truncated
    file.dropped += tokenized.dropped


@contextmanager
def _blaming(file: CorpusFile) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        blame_file(error, file.file, file.param)
        raise
