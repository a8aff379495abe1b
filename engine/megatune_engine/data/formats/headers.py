"""Finds and reads the header of a table, in CSV or in a workbook."""

from collections import Counter
from collections.abc import Collection
from itertools import islice

from megatune_engine.data.fields.names import SPEAKERS, normalize_name
from megatune_engine.data.findings import excerpt
from megatune_engine.data.formats.source import BLANK
from megatune_engine.data.limits import MAX_COLUMN_NAME_CHARS, MAX_COLUMNS
from megatune_engine.errors import DataError

SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 20
# These count once the header is found. They cannot help to find it, since cells hold such words too.
_COMMON_WORDS = {*SPEAKERS, "contents"}


class HeaderError(DataError):
    """It gives only the cause. The reader adds the file and the place."""


def header_row(rows: dict[int, list[str]], names: Collection[str]) -> int:
    """The number of the header among `rows`, which are the table's first that are not blank.

    A title may stand above it, which shows by naming no known field and by leaving cells empty.
    """
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    known = {line: _count_known(rows[line], names) for line in islice(rows, _MAX_TITLE_ROWS)}
    if max(known.values()) > 1:
        return max(known, key=known.__getitem__)
    for line in known:
        filled = sum(bool(cell.strip(BLANK)) for cell in rows[line])
        if known[line] or (len(rows[line]) == width and filled >= max(2, width - 1)):
            return line
    return min(rows)


def header_score(header: list[str], names: Collection[str]) -> int:
    """How many of its cells name a field that training knows."""
    return _count_known(header, {*names, *_COMMON_WORDS})


def column_names(header: list[str]) -> list[str]:
    """A column with no name, such as pandas' index, is left out of the records."""
    if (width := width_of(header)) > MAX_COLUMNS:
        raise HeaderError(f"the header has {width:,} columns, and the limit is {MAX_COLUMNS:,}")
    names = [cell.strip(BLANK) for cell in header[:width]]
    for name, count in Counter(filter(None, names)).items():
        if len(name) > MAX_COLUMN_NAME_CHARS:
            raise HeaderError(
                f"the column name {excerpt(name)} is longer than the limit of {MAX_COLUMN_NAME_CHARS:,} "
                "characters. Shorten it, or add a header row if the file has none"
            )
        if count > 1:
            raise HeaderError(f"the header names {excerpt(name)} twice")
    return names


def repeats_header(header: list[str], first_name: str, cells: list[str]) -> bool:
    """Joining two exports repeats the header, perhaps after a byte-order mark."""
    if len(cells) != len(header):  # first, so that a short row does not pay for a copy of a wide header
        return False
    return cells[0].strip(BLANK + '"') == first_name and cells[1:] == header[1:]


def width_of(cells: list[str]) -> int:
    """Not counting the empty cells at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip(BLANK):
        width -= 1
    return width


def _count_known(cells: list[str], names: Collection[str]) -> int:
    return len({normalize_name(cell.strip(BLANK + '"')) for cell in cells}.intersection(names))
