"""Which encoding a text file is in. The whole file is checked, so decoding cannot fail later."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from megatune_engine.data.findings import Findings, excerpt
from megatune_engine.data.formats.code_pages import guess_code_page

Chunks = Callable[[], Iterator[bytes]]

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SAMPLE_BYTES = 2**16
_HIGH_BYTE = re.compile(rb"[\x80-\xff]")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")


class _Fault(NamedTuple):
    line: int
    cause: str
    undecodable: bool = True

    @property
    def report(self) -> tuple[str, str]:
        return f"line {self.line}", self.cause


def detect_encoding(chunks: Chunks, findings: Findings) -> str:
    evident = _evident_encoding(next(chunks(), b""))
    fault = _first_fault(chunks(), evident or "utf-8")
    if fault is None:
        return evident or "utf-8"
    if evident or not fault.undecodable:
        findings.fail(*fault.report)
    sample = _sample_beyond_ascii(chunks())
    if _is_partly_utf8(sample) or not (page := guess_code_page(sample)):
        findings.fail(*fault.report)
    if fault := _first_fault(chunks(), page):
        findings.fail(*fault.report)
    findings.warn(
        f"not UTF-8, so it was read in the Windows code page {page}, which gives "
        f"{_illustration(sample.decode(page, errors='replace'))}. If that is wrong, save it as UTF-8."
    )
    return page


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero byte beside each ASCII character.
    even, odd = head[0:512:2].count(0), head[1:512:2].count(0)
    if max(even, odd) > max(len(head[:512]) // 16, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_fault(chunks: Iterator[bytes], encoding: str) -> _Fault | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in chunks:
            text = decoder.decode(chunk)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                return _Fault(line, "a NUL byte: the file is binary or damaged", undecodable=False)
            line += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, errors="replace").count("\n")
        name = encoding.removesuffix("-sig").upper()
        return _Fault(
            line,
            f"byte 0x{error.object[error.start]:02X} is not valid {name}: the file is damaged, mixes "
            "encodings, or is in one that cannot be told. Save it as UTF-8",
        )
    return None


def _sample_beyond_ascii(chunks: Iterator[bytes]) -> bytes:
    """The first lines that are not plain ASCII: only they tell encodings apart."""
    sample = b""
    for chunk in chunks:
        if not chunk.isascii():
            sample += b"\n".join(filter(_HIGH_BYTE.search, chunk.splitlines())) + b"\n"
        if len(sample) >= _SAMPLE_BYTES:
            break
    return sample[: sample.rfind(b" ", _SAMPLE_BYTES // 2, _SAMPLE_BYTES) + 1 or _SAMPLE_BYTES]


def _is_partly_utf8(sample: bytes) -> bool:
    """In a code page, a line is valid UTF-8 only by rare accident, and then so are few of its characters."""
    text = sample.decode(errors="replace")
    broken = text.count("\ufffd")
    whole = len(_BEYOND_ASCII.findall(text)) - broken
    clean_lines = sum("\ufffd" not in line and not line.isascii() for line in text.split("\n"))
    return whole >= broken or 20 * clean_lines > text.count("\n")


def _illustration(text: str) -> str:
    first = next(_BEYOND_ASCII.finditer(text), None)
    start = max(0, first.start() - 15) if first else 0
    return excerpt(text[start : start + 40].strip())
