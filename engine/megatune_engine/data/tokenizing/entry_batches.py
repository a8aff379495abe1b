"""Cuts a file's entries into batches that any process can tokenize."""

import pickle
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from megatune_engine.data.batching import batched_by_size
from megatune_engine.data.entries import Entry
from megatune_engine.data.findings import Fault
from megatune_engine.data.formats import Record, Source
from megatune_engine.errors import DataError

_BATCH_BYTES = 2**18
_LEAST_BYTES = 512  # a shorter entry counts as this many, so that a batch has at most 512 entries


class PickledEntry(NamedTuple):
    """Pickling makes an entry compact and ready to send, and gives its true size, tools and item included."""

    place: str
    entry: bytes


class EntryBatch(NamedTuple):
    """Reading runs ahead of tokenizing, so its faults travel among the entries, to be reported in file order."""

    items: list[PickledEntry | Fault]
    size: int  # in bytes
    file: int  # which of a job's files they are from
    position: int = 0  # how much of it has been read
    is_last: bool = False  # then it has no items, and only marks the file's end
    error: DataError | None = None  # what ended the reading


def entry_batches(entries: Iterable[tuple[Record, Entry]], source: Source, file: int) -> Iterator[EntryBatch]:
    """`entries` are being read from `source`, which is number `file` among the job's files."""
    error = None

    def items() -> Iterator[PickledEntry | Fault]:
        nonlocal error
        faults, passed_on = source.findings.faults, 0
        try:
            for record, entry in entries:
                yield from faults[passed_on:]
                passed_on = len(faults)
                yield PickledEntry(record.place, pickle.dumps(entry))
        except DataError as raised:
            error = raised
        yield from faults[passed_on:]

    for batch in batched_by_size(items(), _size, _BATCH_BYTES):
        yield EntryBatch(batch, sum(map(_size, batch)), file, source.position)
    yield EntryBatch([], 0, file, is_last=True, error=error)


def _size(item: PickledEntry | Fault) -> int:
    return 0 if isinstance(item, Fault) else max(_LEAST_BYTES, len(item.entry))
