"""The process that decodes an Excel workbook. It reads one sheet, as CSV is read."""

import resource
import time
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from openpyxl.utils import get_column_letter

from megatune_engine.data.fields.names import normalize_name
from megatune_engine.data.findings import Fault, excerpt
from megatune_engine.data.formats.decoder import Decoder, Reply, serve, set_limit
from megatune_engine.data.formats.headers import SAMPLE_ROWS, column_names, header_row, header_score
from megatune_engine.data.formats.source import BLANK, Record
from megatune_engine.data.formats.xlsx_cells import Cell, SheetRows, WorkbookReader
from megatune_engine.data.limits import MAX_COLUMNS, workbook_limit
from megatune_engine.errors import DataError

_SLOWEST_BYTES_A_SECOND = 100_000  # of XML, which is about a twentieth of the usual speed
_LEAST_SECONDS = 20
_BYTES_A_CELL = 8  # what an empty cell counts for against the limit on the unpacked size
_SHEETS_SHOWN = 5
_DEFECT_ADVICE = "Mend it, or open the workbook in a spreadsheet program and save it again"
_OTHER_ARCHIVES = {
    "content.xml": "an OpenDocument file, such as .ods. Save it as .xlsx or CSV",
    "xl/workbook.bin": "a binary Excel workbook (.xlsb). Save it as .xlsx or CSV",
    "word/document.xml": "a Word document. Save its text as .txt",
}


class _Table(NamedTuple):
    sheet: Any
    header: list[str]
    header_row: int
    has_title: bool


class XlsxDecoder(Decoder):
    memory_advice = "Save the sheet as CSV"

    def decode(self) -> Iterator[Reply]:
        warnings.simplefilter("ignore")  # openpyxl's are about what it would lose on saving
        self._check_archive()
        reader = WorkbookReader(self.stream, read_only=True, data_only=True, keep_links=False)
        reader.read()
        visible = [sheet for sheet in reader.wb.worksheets if sheet.sheet_state == "visible"]
        if not (tables := [table for table in map(self._find_table, visible) if table]):
            return
        # Two known names are enough, so a later sheet does not win by having more.
        table = max(tables, key=lambda table: min(2, header_score(table.header, self.names)))
        if others := [excerpt(each.sheet.title) for each in tables if each is not table]:
            listed = ", ".join(others[:_SHEETS_SHOWN]) + (", ..." if len(others) > _SHEETS_SHOWN else "")
            yield (
                f"only the sheet {excerpt(table.sheet.title)} is read, and not {listed}. To use another, save it "
                "as a file of its own."
            )
        if table.has_title:
            yield f"the header is on row {table.header_row}, and the text above it is skipped."
        yield from self._records(table, f"sheet {excerpt(table.sheet.title)} row" if others else "row")

    def _check_archive(self) -> None:
        """Sets the limits on memory and time. The stated sizes can be trusted, as zipfile reads no further."""
        self.limit_memory(self.packed_bytes)
        with zipfile.ZipFile(self.stream) as archive:
            members, unpacked = set(archive.namelist()), sum(each.file_size for each in archive.infolist())
        if other := next((kind for member, kind in _OTHER_ARCHIVES.items() if member in members), None):
            raise DataError(f"the file is {other}")
        if "[Content_Types].xml" not in members:
            raise DataError(
                "the file is a ZIP archive, and no Excel workbook. Upload the files that are in it"
            )
        if unpacked > (limit := workbook_limit(self.packed_bytes)):
            raise DataError(
                f"the workbook unpacks to more than the limit of {limit:,} bytes. {self.memory_advice}"
            )
        self.limit_memory(unpacked)
        # Any number of sheets can name one and the same member, which is then parsed for each.
        seconds = _LEAST_SECONDS + unpacked / _SLOWEST_BYTES_A_SECOND
        set_limit(resource.RLIMIT_CPU, int(time.process_time() + seconds))

    def _find_table(self, sheet: Any) -> _Table | None:
        if not (head := dict(islice(SheetRows(sheet), SAMPLE_ROWS))):
            return None
        last_column = max(max(cells) for cells in head.values())
        width = min(last_column, MAX_COLUMNS) + 1
        rows = {
            number: [cells[at].text if at in cells else "" for at in range(width)]
            for number, cells in head.items()
        }
        number = header_row(rows, self.names)
        return _Table(sheet, rows[number], number, has_title=number > min(rows))

    def _records(self, table: _Table, row_word: str) -> Iterator[Reply]:
        self.place = f"{row_word} {table.header_row}"
        names = {column: name for column, name in enumerate(column_names(table.header)) if name}
        header_fields = {name: table.header[column] for column, name in names.items()}
        rows, remarks = SheetRows(table.sheet), dict[str, str]()
        empty_cells_left = workbook_limit(self.packed_bytes) // _BYTES_A_CELL
        for number, cells in rows:
            if number <= table.header_row:
                continue
            self.place = f"{row_word} {number}"
            empty_cells_left -= max(0, len(names) - len(cells))
            if empty_cells_left < 0:
                raise DataError(
                    f"the table has {len(names):,} columns, and nearly all of its cells are empty"
                )
            fields, faults = dict.fromkeys(names.values(), ""), []
            for column, cell in cells.items():
                name, address = names.get(column), f"{get_column_letter(column + 1)}{number}"
                if name and cell.defect and normalize_name(name) in self.names:
                    cause = f"the column {excerpt(name)} holds {cell.defect}. {_DEFECT_ADVICE}"
                    faults.append(Fault(self.place, cause))
                if remark := _remark(name, cell):
                    remarks.setdefault(remark, f"{address}, {excerpt(cell.defect or cell.text)}")
                if name:
                    fields[name] = cell.text
            yield from faults
            if not faults and fields != header_fields and any(text.strip(BLANK) for text in fields.values()):
                yield Record(self.place, self.converter.convert(fields))
        yield from (f"{remark}. The first is {example}." for remark, example in remarks.items())
        merged = rows.merged_cells.mergeCell if rows.merged_cells else ()
        if area := next((area for area in merged if area.min_row > table.header_row), None):
            yield f"of merged cells, such as {area.coord}, only the first has the value, and the others are empty."


def _remark(column_name: str | None, cell: Cell) -> str | None:
    if not column_name:
        return "a cell in a column that has no name is left out" if cell.text.strip(BLANK) else None
    return "a cell that has no value is read as empty" if cell.defect else cell.remark


if __name__ == "__main__":
    serve({"xlsx": XlsxDecoder})
