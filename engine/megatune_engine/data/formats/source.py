"""What the reader of every format takes and gives: a file, unpacked and decoded, and its records."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import dropwhile, islice
from typing import Any, BinaryIO, NamedTuple, TextIO, cast

import chardet

from megatune_engine.data.findings import Findings, excerpt
from megatune_engine.data.limits import MAX_BLANK_LINES, MAX_ROW_CHARS, ROW_TOO_LONG, unpacked_limit
from megatune_engine.errors import DataError
from megatune_engine.spec import DataFile

GZIP_MAGIC = b"\x1f\x8b"
# Joining files leaves byte-order marks between rows, and old Windows tools end a file with Ctrl-Z.
BLANK = " \t\n\xa0\ufeff\x1a"
_CHUNK_BYTES = 2**13  # small, since chardet scores only the first 16 kB of a sample made of whole chunks
_SAMPLE_CHUNKS = 32
_NON_ASCII_TEXT = re.compile(r".{0,15}[^\x00-\x7f].{0,25}")
_ESCAPING_CODECS = {"idna", "punycode", "raw-unicode-escape", "unicode-escape"}  # no file is saved in these
_ADVICE = "If the encoding is wrong, name the right one with `encoding`, or save the file as UTF-8."


def codec_name(encoding: str) -> str:
    """Python's own name for a text encoding. Any other name is a DataError."""
    with suppress(LookupError, ValueError):
        "".encode(encoding)  # refuses codecs that are not for text, such as hex and rot13
        if (name := codecs.lookup(encoding).name) not in _ESCAPING_CODECS:
            return name
    raise DataError(
        f"{excerpt(encoding)} is not a text encoding. Give `encoding` a name such as utf-8, cp1252 or gbk.",
        param="encoding",
    )


class Record(NamedTuple):
    place: str  # "line 12", or "row 12" where the format has no lines
    fields: dict[str, Any]
    continues: bool = False  # a passage of running text that the next record carries on


class Source:
    """Every reader starts from the top of the file, so use one at a time."""

    def __init__(self, file: DataFile, stream: BinaryIO, findings: Findings) -> None:
        self.findings = findings
        self.size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        self.gzipped = stream.read(2) == GZIP_MAGIC
        self.extension = file.name.strip().lower().removesuffix(".gz").rpartition(".")[2]
        self._stream = stream
        self._named_encoding = None if file.encoding is None else codec_name(file.encoding)

    @property
    def position(self) -> int:
        """How much of `size` has been read."""
        return self._stream.tell()

    @cached_property
    def encoding(self) -> str:
        encoding = self.presumed_encoding()
        self._check_text(encoding)
        return encoding

    def presumed_encoding(self) -> str:
        """Unlike `encoding`, it is not checked against the file."""
        return self._named_encoding or self._detect_encoding()

    @contextmanager
    def binary(self) -> Iterator[BinaryIO]:
        self._stream.seek(0)
        try:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=self._stream)) if self.gzipped else self._stream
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
                if text.read(1) != "\ufeff":  # only some codecs skip a byte-order mark themselves
                    text.seek(0)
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

    def _detect_encoding(self) -> str:
        # ASCII reads the same in every code page, so the sample starts where the file stops being ASCII.
        past_ascii = dropwhile(bytes.isascii, self.chunks())
        sample = b"".join(islice(past_ascii, _SAMPLE_CHUNKS))
        guess = chardet.detect(
            sample or next(self.chunks(), b""),
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            exclude_encodings=["shift_jis_2004"],  # it reads JSON's backslashes as yen signs; cp932 does not
            prefer_superset=True,
            compat_names=False,
        )
        # chardet names none for what it takes to be binary, which includes any text that opens with "BM".
        return guess["encoding"] or "utf-8"

    def _check_text(self, encoding: str) -> None:
        """Decodes the whole file once, so that no reader meets a bad byte or passes the size limit."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        name = encoding.removesuffix("-sig").upper()
        needs_warning = not name.startswith("UTF")
        line = 1
        try:
            for decoded in codecs.iterdecode(self.chunks(), encoding):
                text, nul, _ = newlines.decode(decoded).partition("\0")
                line += text.count("\n")
                if nul:
                    self.findings.fail(
                        f"line {line}", f"a NUL byte: the file is binary or damaged. {_ADVICE}"
                    )
                if needs_warning and not text.isascii():
                    quote = excerpt(_NON_ASCII_TEXT.findall(text)[0])
                    self.findings.warn(f"read as {name}, which gives {quote}. {_ADVICE}")
                    needs_warning = False
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, errors="replace")
            line += newlines.decode(before, final=True).count("\n")
            self.findings.fail(
                f"line {line}",
                f"byte 0x{error.object[error.start]:02X} is not valid {name}: the file is damaged, mixes "
                f"encodings, or is in another one. {_ADVICE}",
            )
        except UnicodeError as error:  # UTF-16 or UTF-32 with no byte-order mark
            self.findings.fail(f"line {line}", f"not valid {name} ({error}). {_ADVICE}")
