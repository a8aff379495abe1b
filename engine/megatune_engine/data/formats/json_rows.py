"""JSON Lines, and JSON documents: an array of objects, or objects spread over several lines each."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from megatune_engine.data.findings import Findings
from megatune_engine.data.formats.source import BLANK, Record, Source
from megatune_engine.data.json_values import decode_value, describe, kind_of
from megatune_engine.data.limits import MAX_ROW_CHARS, ROW_TOO_LONG
from megatune_engine.errors import DataError

_CONTENT = re.compile(f"[^{BLANK}]")
_CHUNK_CHARS = 2**20
_LONGEST_LITERAL = 12  # a value cut inside "-Infinity" or an escape fails this near to the cut


def read_json_lines(source: Source) -> Iterator[Record]:
    for number, line in enumerate(source.lines(), 1):
        place = f"line {number}"
        try:
            values = _values_on(line)
        except json.JSONDecodeError as error:
            source.findings.error(place, f"not valid JSON at column {error.pos + 1}: {describe(error)}")
        except DataError as error:
            source.findings.error(place, str(error))
        else:
            for value in values:
                yield from _record(place, value, source.findings)


def read_json_document(source: Source) -> Iterator[Record]:
    """A syntax error ends the reading, since nothing marks where the next row begins."""
    with source.text() as text:
        cursor = _Cursor(text, source.findings)
        while cursor.peek():
            for line, value in _elements(cursor) if cursor.take("[") else [cursor.value()]:
                place = f"line {line} (row {cursor.values})"
                yield from _record(place, value, source.findings)
            cursor.take(",")


def _values_on(line: str) -> list[Any]:
    """Usually one. Joining a file that lacks its final newline to another puts two on a line."""
    line = line.rstrip(BLANK).removesuffix(",")
    values = []
    position = 0
    while content := _CONTENT.search(line, position):
        value, position = decode_value(line, content.start())
        values.append(value)
    return values


def _record(place: str, value: Any, findings: Findings) -> Iterator[Record]:
    if isinstance(value, dict):
        yield Record(place, value)
    else:
        findings.error(place, f"a row must be a JSON object, not {kind_of(value)}")


class _Cursor:
    """Reads JSON values one after another, holding little more than one of them in memory.

    ijson would change what users train on: it respells 2.5e-3 as 0.0025, turns half an emoji into "?",
    refuses Python's NaN and a comma after the last row, and gives no line for a row or a fault.
    """

    def __init__(self, text: TextIO, findings: Findings) -> None:
        self.values = 0
        self._text = text
        self._findings = findings
        self._buffer = ""
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not padding; empty at the end of the file."""
        while not (content := _CONTENT.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(content.start())
        return content.group()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self) -> tuple[int, Any]:
        """The next value, and the line on which it starts."""
        self.peek()
        line = self._line
        value, end = self._decode()
        self._check_length(end)
        self._advance(end)
        self.values += 1
        return line, value

    def fail(self, cause: str) -> NoReturn:
        self._findings.fail(f"line {self._line}", cause)

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return decode_value(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cut = error.pos + _LONGEST_LITERAL >= len(self._buffer) or "Unterminated" in error.msg
                if cut:
                    self._check_length(len(self._buffer))
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    self.fail(f"not valid JSON: {describe(error)}")
            except DataError as error:
                self.fail(str(error))

    def _check_length(self, end: int) -> None:
        if end - self._position > MAX_ROW_CHARS:
            self.fail(ROW_TOO_LONG)

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        more = self._text.read(max(_CHUNK_CHARS, len(self._buffer) - self._position))
        if more:
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        return bool(more)


def _elements(cursor: _Cursor) -> Iterator[tuple[int, Any]]:
    while not cursor.take("]"):
        if not cursor.peek():
            cursor.fail("the array is never closed: the file may be cut short")
        yield cursor.value()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            cursor.fail("not valid JSON: expecting ',' or ']' after a row")
