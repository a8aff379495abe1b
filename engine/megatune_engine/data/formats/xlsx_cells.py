"""A worksheet's cells, each as the text that a CSV file would hold."""

import datetime
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from megatune_engine.data.formats.source import BLANK

_PLAIN_FORMATS = ("General", "@")
_NO_RESULT = "a formula that was never calculated"
_DATE = "a date or time is read in ISO form"
_NUMBER = "a number is read without its cell's format"


class Cell(NamedTuple):
    text: str
    defect: str | None = None  # what it holds in place of a value
    remark: str | None = None  # how its text may differ from what the sheet shows


class WorkbookReader(ExcelReader):
    """Leaves shared strings escaped. openpyxl undoes only _x005F_, after which plain text can look like an escape."""

    def read_strings(self) -> None:
        if (part := self.package.find(SHARED_STRINGS)) is None:
            return
        with self.archive.open(part.PartName[1:]) as source:
            for _, node in iterparse(source):
                if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                    self.shared_strings.append(Text.from_tree(node).content)
                    node.clear()


class SheetRows(WorkSheetParser):
    """Extends openpyxl's private parser, which is why its version is pinned.

    The public `iter_rows` yields every empty cell, and a sheet has 17 billion. Nor does it tell an empty cell from
    a formula that has no result.
    """

    def __init__(self, sheet: Any) -> None:
        book = sheet.parent
        super().__init__(
            sheet._get_source(),
            sheet._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        self._sheet = sheet

    def __iter__(self) -> Iterator[tuple[int, dict[int, Cell]]]:
        """The number of each row that is not blank, and its cells by column, which count from 0."""
        for number, parsed in self.parse():
            self.row_dimensions.clear()  # it would keep the height of every row
            cells = {column: cell for column, cell in parsed if cell}
            if any(cell.defect or cell.text.strip(BLANK) for cell in cells.values()):
                yield number, cells

    def parse_cell(self, element: Any) -> tuple[int, Cell | None]:
        parsed = super().parse_cell(element)
        column, value = parsed["column"] - 1, parsed["value"]
        if value is None:
            # A formula whose result is the empty string has the type "str".
            has_no_result = element.find(FORMULA_TAG) is not None and element.get("t") != "str"
            return column, Cell("", _NO_RESULT) if has_no_result else None
        if parsed["data_type"] == "e":
            return column, Cell("", f"the error {value}")
        if isinstance(value, str):
            return column, Cell(_unescaped(value))
        if isinstance(value, bool):
            return column, Cell(str(value).upper())
        if isinstance(value, int | float):
            text = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel shows 15 digits
            is_plain = (
                not parsed["style_id"] or ReadOnlyCell(self._sheet, **parsed).number_format in _PLAIN_FORMATS
            )
            return column, Cell(text, remark=None if is_plain else _NUMBER)
        is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
        return column, Cell(str(value.date() if is_day else value), remark=_DATE)


def _unescaped(text: str) -> str:
    """A workbook spells control characters as _x000D_, and some writers an emoji as two such halves."""
    if "_x" in text:
        text = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16")
    return re.sub("\r\n?", "\n", text)
