"""Which format a file is in. Binary formats are known by their first bytes, and text by content and extension."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from megatune_engine.data.formats.child_process import read_in_child
from megatune_engine.data.formats.json_rows import read_json_document, read_json_lines
from megatune_engine.data.formats.plain_text import read_plain_text
from megatune_engine.data.formats.source import BLANK, GZIP_MAGIC, Record, Source
from megatune_engine.data.formats.tables import CsvTable, find_table, read_table

_HEAD_CHARS = 2**18
# An Arrow stream has no name at its start, only the mark that opens each of its messages.
_READ_IN_CHILD = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow", b"PK\x03\x04": "xlsx"}
_JSON_EXTENSIONS = {"json", "jsonl", "ndjson"}
_TABLE_EXTENSIONS = {"csv", "tsv", "tab"}
_TEXT_EXTENSIONS = {"txt", "text", "md"}
_OPENS_AS_JSON = re.compile(r'(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_FORMATS = "JSONL, a JSON array, CSV, TSV, xlsx, Parquet, Arrow or plain text named .txt"
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old Excel (.xls) or Word file, or a workbook with a password",
    b"%PDF-": "a PDF",
    GZIP_MAGIC: "packed with gzip twice",
    b"BZh9": "packed with bzip2",
    b"\xfd7zXZ": "packed with xz",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
}


def is_compressed(path: Path) -> bool:
    """Whether the file's size says little of how much it holds."""
    with path.open("rb") as stream:
        return stream.read(max(map(len, _READ_IN_CHILD))).startswith((GZIP_MAGIC, *_READ_IN_CHILD))


def is_binary(start: bytes) -> bool:
    """Whether the first bytes of a file, once out of any gzip, name a format that is not text."""
    return start.startswith((*_READ_IN_CHILD, *_UNSUPPORTED))


def read_records(source: Source, names: Collection[str]) -> Iterator[Record]:
    """Faults go to `source.findings`. `names` are the normalized field names that mark a table's header."""
    magic = next(source.chunks(), b"")
    for signature, kind in _READ_IN_CHILD.items():
        if magic.startswith(signature):
            return read_in_child(source, kind, names)
    for signature, kind in _UNSUPPORTED.items():
        if magic.startswith(signature):
            source.findings.fail(None, f"the file is {kind}. Save it as {_FORMATS}, with or without gzip")
    head = source.head(_HEAD_CHARS)
    content = head.lstrip(BLANK)
    if source.extension in _JSON_EXTENSIONS or _OPENS_AS_JSON.match(content):
        return read_json_lines(source) if _is_json_lines(content) else read_json_document(source)
    table = find_table(head, names)
    if table and _is_table(table, source.extension):
        return read_table(source, table)
    if content and source.extension not in _TEXT_EXTENSIONS:
        source.findings.fail(None, f"its format cannot be told from its name or content. Use {_FORMATS}")
    return read_plain_text(source)


def _is_table(table: CsvTable, extension: str) -> bool:
    if extension in _TEXT_EXTENSIONS:  # Excel names its TSV files .txt
        return table.known_names > 1 and table.regularity > 0.9
    return extension in _TABLE_EXTENSIONS or table.regularity > 0.9


def _is_json_lines(content: str) -> bool:
    """JSON Lines, or one JSON document? A damaged first row counts as JSON Lines, whose reader lists every error."""
    first, _, rest = content.partition("\n")
    if first.startswith("["):
        return rest.lstrip().startswith("[")
    if not first.startswith("{") or rest.startswith("{"):
        return True
    with suppress(ValueError, RecursionError):
        _, end = json.JSONDecoder().raw_decode(content)
        return end <= len(first)
    return first.strip() != "{"
