"""CSV and TSV. Every cell stays text, exactly as written."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from megatune_engine.data.formats.headers import (
    SAMPLE_ROWS,
    HeaderError,
    column_names,
    header_row,
    header_score,
    repeats_header,
    width_of,
)
from megatune_engine.data.formats.source import Record, Source
from megatune_engine.data.limits import MAX_ROW_CHARS, ROW_TOO_LONG

_DELIMITERS = ",\t;|"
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
    # With a comma in each row of a TSV file, commas fit as well as tabs, but only if the header is taken for a title.
    return max(
        tables, key=lambda table: (table.known_names, table.regularity, -table.header_line), default=None
    )


def read_table(source: Source, table: CsvTable) -> Iterator[Record]:
    if table.delimiter == "\t" and _quotes_are_text(source, table):
        table = replace(table, quoted=False)
    rows = _Rows(source.lines(), table)
    try:
        header = next(rows, [])
        names = column_names(header)
        if table.has_title:
            source.findings.warn(
                f"the header is on line {table.header_line}, and the text above it is skipped."
            )
        for cells in rows:
            if width_of(cells) > len(names):
                source.findings.error(
                    rows.place,
                    f"{width_of(cells)} cells under a header of {len(names)}. Put quotes around a cell that "
                    f"holds {table.delimiter!r}",
                )
            elif not repeats_header(header, names[0], cells):
                yield Record(
                    rows.place, {name: cell for name, cell in zip(names, cells, strict=False) if name}
                )
    except _RowTooLongError:
        source.findings.fail(rows.place, f"{ROW_TOO_LONG}, or {_BAD_QUOTE}")
    except HeaderError as error:
        source.findings.fail(rows.place, str(error))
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
            if width_of(cells := next(self._reader)):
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
    for cells in islice(reader, SAMPLE_ROWS):
        if width_of(cells):
            rows[line] = cells
        line = reader.line_num + 1
    if not rows:
        return None
    header_line = header_row(rows, names)
    header = rows[header_line]
    body = [cells for line, cells in rows.items() if line >= header_line]
    regularity = sum(len(cells) == len(header) for cells in body) / len(body)
    return CsvTable(
        delimiter,
        header_line,
        has_title=header_line > min(rows),
        known_names=header_score(header, names),
        regularity=regularity if len(header) > 1 else regularity / 2,
        space_after_delimiter=len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]),
    )


def _quotes_are_text(source: Source, table: CsvTable) -> bool:
    """Spreadsheets quote the cells of a TSV file and most programs do not. True if it is regular only unquoted."""

    def fits(reading: CsvTable) -> bool:
        with suppress(csv.Error):
            return len({len(cells) for cells in _Rows(source.lines(), reading)}) == 1
        return False

    return not fits(table) and fits(replace(table, quoted=False))
