"""From a file in any format to its records. Nothing here imports torch or transformers."""

from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager

from megatune_engine.data.fields.names import PART_OF, normalize_name
from megatune_engine.data.findings import Findings
from megatune_engine.data.formats.detection import is_compressed, read_records
from megatune_engine.data.formats.source import Record, Source, codec_name
from megatune_engine.spec import DataFile

__all__ = ["Record", "Source", "check_syntax", "codec_name", "is_compressed", "open_source", "records"]


def check_syntax(file: DataFile) -> int:
    """The number of records, or a DataError that lists the faults."""
    with open_source(file) as source:
        return sum(1 for _ in records(source))


@contextmanager
def open_source(file: DataFile) -> Iterator[Source]:
    """On leaving, raises every error that was found in the meantime."""
    findings = Findings(file.name)
    with file.path.open("rb") as stream:
        yield Source(file, stream, findings)
    findings.raise_errors()


def records(source: Source, own_names: Collection[str] = ()) -> Generator[Record]:
    """`own_names` are fields that the user has named, which help to find a table's header."""
    empty = True
    for record in read_records(source, {*PART_OF, *map(normalize_name, own_names)}):
        empty = False
        yield record
    if empty:
        source.findings.raise_errors()
        source.findings.fail(None, "the file has no rows")
