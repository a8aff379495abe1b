"""CSV and TSV. Every cell stays text, exactly as written."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from megatune_engine.data.findings import excerpt
from megatune_engine.data.formats.source import BLANK, Record, Source
from megatune_engine.data.limits import MAX_COLUMN_NAME_CHARS, MAX_COLUMNS, MAX_ROW_CHARS, ROW_TOO_LONG
from megatune_engine.data.names import SPEAKERS, normalize_name

_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 20
# These count once the header is found. They cannot help to find it, since cells hold such words too.
_COMMON_WORDS = {*SPEAKERS, "contents"}
_BAD_QUOTE = 'a quote is never closed, or one inside a quoted cell is not doubled as ""'

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))


@dataclass(frozen=True)
class CsvTable:
    delimiter: str
    header_line: int
    has_title: bool  # there is text above the header
    known_names: int  # in the header
    regularity: float  # the share of rows as wide as the header
    space_after_delimiter: bool
    quoted: bool = True


def find_table(head: str, names: Collection[str]) -> CsvTable | None:
    """The delimiter and header row that fit the file's head best. A header is known by holding `names`."""
    tables = [table for delimiter in _DELIMITERS if (table := _table_with(delimiter, head, names))]
    return max(tables, key=lambda table: (table.known_names, table.regularity), default=None)


def read_table(source: Source, table: CsvTable) -> Iterator[Record]:
    if table.delimiter == "\t" and _quotes_are_text(source, table):
        table = replace(table, quoted=False)
    rows = _Rows(source.lines(), table)
    try:
        header = next(rows, [])
        names = _column_names(header, source, rows.place)
        if table.has_title:
            source.findings.warn(
                f"the header is on line {table.header_line}, and the text above it is skipped."
            )
        for cells in rows:
            if _width(cells) > len(names):
                source.findings.error(
                    rows.place,
                    f"{_width(cells)} cells under a header of {len(names)}. Put quotes around a cell that "
                    f"holds {table.delimiter!r}",
                )
            elif not _repeats(header, names[0], cells):
                yield Record(
                    rows.place, {name: cell for name, cell in zip(names, cells, strict=False) if name}
                )
    except _RowTooLongError:
        source.findings.fail(rows.place, f"{ROW_TOO_LONG}, or {_BAD_QUOTE}")
    except csv.Error as error:
        source.findings.fail(rows.place, f"{_BAD_QUOTE} ({error})")


class _RowTooLongError(csv.Error):
    pass


class _Rows:
    """The rows that are not blank, from the header on."""

    def __init__(self, lines: Iterable[str], table: CsvTable) -> None:
        self.line = table.header_line
        self._first_line = table.header_line
        self._row_chars = 0
        self._reader = csv.reader(
            self._measured(islice(lines, table.header_line - 1, None)),
            delimiter=table.delimiter,
            quoting=csv.QUOTE_MINIMAL if table.quoted else csv.QUOTE_NONE,
            skipinitialspace=table.space_after_delimiter,
            strict=True,
        )

    @property
    def place(self) -> str:
        """Where the latest row starts."""
        return f"line {self.line}"

    def __iter__(self) -> "_Rows":
        return self

    def __next__(self) -> list[str]:
        while True:
            self.line = self._first_line + self._reader.line_num
            self._row_chars = 0
            if _width(cells := next(self._reader)):
                return cells

    def _measured(self, lines: Iterable[str]) -> Iterator[str]:
        """Quotes let a row span any number of lines, so it is measured before all of it is in memory."""
        for line in lines:
            self._row_chars += len(line)
            if self._row_chars - line.endswith("\n") > MAX_ROW_CHARS:
                raise _RowTooLongError
            yield line


def _table_with(delimiter: str, head: str, names: Collection[str]) -> CsvTable | None:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter)
    rows: dict[int, list[str]] = {}
    line = 1
    for cells in islice(reader, _SAMPLE_ROWS):
        if _width(cells):
            rows[line] = cells
        line = reader.line_num + 1
    if not rows:
        return None
    header_line = _header_line(rows, names)
    header = rows[header_line]
    body = [cells for line, cells in rows.items() if line >= header_line]
    regularity = sum(len(cells) == len(header) for cells in body) / len(body)
    return CsvTable(
        delimiter,
        header_line,
        has_title=header_line > min(rows),
        known_names=_count_known(header, {*names, *_COMMON_WORDS}),
        regularity=regularity if len(header) > 1 else regularity / 2,
        space_after_delimiter=len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]),
    )


def _header_line(rows: dict[int, list[str]], names: Collection[str]) -> int:
    """A title above the header names no field, and leaves cells empty."""
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    known = {line: _count_known(rows[line], names) for line in islice(rows, _MAX_TITLE_ROWS)}
    if max(known.values()) > 1:
        return max(known, key=known.__getitem__)
    for line in known:
        filled = sum(bool(cell.strip(BLANK)) for cell in rows[line])
        if known[line] or (len(rows[line]) == width and filled >= max(2, width - 1)):
            return line
    return min(rows)


def _count_known(cells: list[str], names: Collection[str]) -> int:
    return len({normalize_name(cell.strip(BLANK + '"')) for cell in cells}.intersection(names))


def _quotes_are_text(source: Source, table: CsvTable) -> bool:
    """Spreadsheets quote the cells of a TSV file and most programs do not. Only one reading tends to fit."""

    def fits(reading: CsvTable) -> bool:
        with suppress(csv.Error):
            return len({len(cells) for cells in _Rows(source.lines(), reading)}) == 1
        return False

    return not fits(table) and fits(replace(table, quoted=False))


def _column_names(header: list[str], source: Source, place: str) -> list[str]:
    """A column with no name, such as pandas' index, is left out of the records."""
    if (width := _width(header)) > MAX_COLUMNS:
        source.findings.fail(place, f"the header has {width:,} columns, and the limit is {MAX_COLUMNS:,}")
    names = [cell.strip(BLANK) for cell in header[:width]]
    for name, count in Counter(filter(None, names)).items():
        if len(name) > MAX_COLUMN_NAME_CHARS:
            source.findings.fail(
                place,
                f"the column name {excerpt(name)} is longer than the limit of {MAX_COLUMN_NAME_CHARS:,} "
                "characters. Shorten it, or add a header row if the file has none",
            )
        if count > 1:
            source.findings.fail(place, f"the header names {excerpt(name)} twice")
    return names


def _repeats(header: list[str], first_name: str, cells: list[str]) -> bool:
    """Joining two exports repeats the header, perhaps after a byte-order mark."""
    if len(cells) != len(header):  # first, so that a short row does not pay for a copy of a wide header
        return False
    return cells[0].strip(BLANK + '"') == first_name and cells[1:] == header[1:]


def _width(cells: list[str]) -> int:
    """Not counting the empty cells at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip(BLANK):
        width -= 1
    return width
