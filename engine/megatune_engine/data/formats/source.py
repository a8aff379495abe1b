"""A file as bytes or as lines of text, unpacked and decoded."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import BinaryIO, TextIO, cast

from megatune_engine.data.findings import Findings
from megatune_engine.data.formats.encodings import detect_encoding
from megatune_engine.data.limits import MAX_BLANK_LINES, MAX_ROW_CHARS, ROW_TOO_LONG, unpacked_limit
from megatune_engine.spec import DataFile

GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 2**20


class Source:
    """Every reader starts from the top of the file, so use one at a time."""

    def __init__(self, file: DataFile, stream: BinaryIO, findings: Findings) -> None:
        self.findings = findings
        self.size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        self.packed = stream.read(2) == GZIP_MAGIC
        self.extension = file.name.strip().lower().removesuffix(".gz").rpartition(".")[2]
        self._stream = stream

    @property
    def position(self) -> int:
        """How much of `size` has been read."""
        return self._stream.tell()

    @cached_property
    def encoding(self) -> str:
        return detect_encoding(self.chunks, self.findings)

    @contextmanager
    def binary(self) -> Iterator[BinaryIO]:
        self._stream.seek(0)
        try:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=self._stream)) if self.packed else self._stream
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            self.findings.fail(None, f"the gzip data is damaged or cut short ({error})")

    def chunks(self) -> Iterator[bytes]:
        limit = unpacked_limit(self.size)
        with self.binary() as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                if stream.tell() > limit:
                    self.findings.fail(
                        None, f"it unpacks to more than the limit of {limit:,} bytes. Upload it unpacked"
                    )
                yield chunk

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """CRLF and CR arrive as LF. Nothing else ends a line: U+2028 is an ordinary character."""
        encoding = self.encoding
        with self.binary() as stream:
            text = io.TextIOWrapper(stream, encoding=encoding)
            try:
                yield text
            finally:
                if not stream.closed:
                    text.detach()

    def head(self, length: int) -> str:
        with self.text() as text:
            return text.read(length)

    def lines(self) -> Iterator[str]:
        number = blank = 0
        with self.text() as text:
            while line := text.readline(MAX_ROW_CHARS + 2):
                number += 1
                blank = blank + 1 if line.isspace() else 0
                if len(line) - line.endswith("\n") > MAX_ROW_CHARS:
                    self.findings.fail(f"line {number}", ROW_TOO_LONG)
                if blank > MAX_BLANK_LINES:
                    self.findings.fail(
                        f"line {number}", f"more than {MAX_BLANK_LINES:,} blank lines in a row"
                    )
                yield line
