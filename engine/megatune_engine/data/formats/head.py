"""The first bytes of a text file, read as if they were the file, so that a look at a huge one is quick."""

import io

from megatune_engine.data.findings import Findings
from megatune_engine.data.formats.detection import is_binary
from megatune_engine.data.formats.source import Source
from megatune_engine.errors import DataError
from megatune_engine.spec import DataFile

HEAD_BYTES = 4 * 2**20


def open_head(head: DataFile) -> Source | None:
    """`head` holds the file's first `HEAD_BYTES`. None for a format that cannot be read without its end."""
    try:
        with head.path.open("rb") as stream, Source(head, stream, Findings(head.name)).binary() as unpacked:
            start = unpacked.read(HEAD_BYTES)
    except DataError:
        return None
    if is_binary(start):
        return None
    encoding = Source(head, io.BytesIO(start), Findings(head.name)).presumed_encoding()
    text = start.decode(encoding, errors="replace")  # the cut may run through a character
    # A line that is cut short would make a regular table look ragged. A JSON array may have only one line.
    last_line_end = max(text.rfind(line_end, len(text) // 2) for line_end in "\n\r")
    end = last_line_end + 1 if last_line_end >= 0 else len(text)
    as_utf8 = DataFile(head.path, head.name, "utf-8")
    return Source(as_utf8, io.BytesIO(text[:end].encode(errors="replace")), Findings(head.name))
