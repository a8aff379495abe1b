"""The fields of a file's first rows, for someone who is choosing `columns`."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from megatune_engine.catalog import METHODS
from megatune_engine.data.entries import Conversation, Document
from megatune_engine.data.fields.names import PARTS
from megatune_engine.data.fields.objects import is_blank
from megatune_engine.data.findings import Findings, RowNotes
from megatune_engine.data.formats import Record, Source, open_source, records
from megatune_engine.data.formats.head import open_head
from megatune_engine.data.layouts.columns import Columns, Parts
from megatune_engine.data.layouts.feedback import with_label
from megatune_engine.data.layouts.nested_pairs import flattened
from megatune_engine.data.layouts.reading import read_entry
from megatune_engine.data.limits import MAX_COLUMN_NAME_CHARS
from megatune_engine.errors import DataError
from megatune_engine.spec import DataFile, Method

MAX_ROWS, MAX_FIELDS = 100, 200
_EXAMPLE_CHARS = 80
# By a method's kind of data.
_PARTS_NOT_READ = {
    "demonstrations": {"chosen", "rejected"},
    "labelled": {"chosen", "rejected"},
    "pairs": {"completion", "reasoning", "text"},
    "prompts": {"completion", "reasoning", "text", "chosen", "rejected"},
}


@dataclass
class Field:
    name: str
    example: str = ""
    part: str | None = None


@dataclass(frozen=True)
class FieldList:
    fields: list[Field]
    needs_columns: bool


def list_fields(file: DataFile, method: Method) -> FieldList:
    """A text file is decoded to its end first, so try `list_fields_of_head` on a large one."""
    survey = _Survey(method)
    with open_source(file) as source:
        survey.read(source)
    return survey.result()


def list_fields_of_head(head: DataFile, method: Method) -> FieldList | None:
    """`head` holds only the first bytes of a file. None if it takes the whole file to tell, or to name a fault."""
    survey, source = _Survey(method), open_head(head)
    if source is None:
        return None
    with suppress(DataError):
        survey.read(source)
    # An error at the head's end is only the row that was cut in two. One before it is the file's own.
    is_sound = not source.findings.faults or source.position == source.size
    return survey.result() if survey.rows and is_sound else None


class _Survey:
    """Keeps no row, as one may be megabytes long."""

    def __init__(self, method: Method) -> None:
        self.rows = 0
        self._unreadable_rows = 0
        self._method, self._data = method, METHODS[method].data
        self._columns = Columns({}, labelled=self._data == "labelled")
        self._fields: dict[str, Field] = {}

    def read(self, source: Source) -> None:
        with closing(records(source, self._columns.known_fields)) as found:
            for record in islice(found, MAX_ROWS):
                self.rows += 1
                self._add(record)

    def result(self) -> FieldList:
        """`needs_columns` only if most rows are unreadable, since `columns` would change the good rows too."""
        by_importance = sorted(self._fields.values(), key=lambda field: field.part is None)
        kept = {field.name for field in by_importance[:MAX_FIELDS]}
        fields = [field for field in self._fields.values() if field.name in kept]
        return FieldList(fields, needs_columns=2 * self._unreadable_rows > self.rows)

    def _add(self, record: Record) -> None:
        values, played = record.fields, {}
        try:
            values = flattened(values)
            parts = self._columns.parts(values)
            played = dict(self._parts_by_name(parts))
            self._require_readable(record, parts)
        except DataError:
            self._unreadable_rows += 1
        else:
            for name in parts.unused():  # such as the `text` beside a prompt and its completion
                played.pop(name, None)
        for name, value in values.items():
            if len(name) <= MAX_COLUMN_NAME_CHARS:
                field = self._fields.setdefault(name, Field(name))
                field.example = field.example or _example(value)
                field.part = field.part or played.get(name)

    def _parts_by_name(self, parts: Parts) -> Iterator[tuple[str, str]]:
        for part in PARTS:
            if part not in _PARTS_NOT_READ[self._data]:
                yield from ((name, part) for name in parts.fields_of(part))

    def _require_readable(self, record: Record, parts: Parts) -> None:
        ignored_notes = RowNotes(Findings(""), record.place)
        entry = read_entry(record, parts, self._method, ignored_notes)
        if self._data == "labelled" and isinstance(entry, Conversation | Document):
            with_label(entry, parts, ignored_notes)


def _example(value: Any) -> str:
    if is_blank(value):
        return ""
    text = value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _EXAMPLE_CHARS else f"{text[: _EXAMPLE_CHARS - 1]}…"
