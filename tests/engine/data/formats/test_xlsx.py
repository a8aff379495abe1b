import datetime
import io
import random
import zipfile

import openpyxl
import pytest

from megatune_engine.data.findings import Fault
from megatune_engine.data.formats import Record, check_syntax
from megatune_engine.data.formats.xlsx_child import XlsxDecoder
from megatune_engine.errors import DataError
from tests.engine.data.files import read_file, saved_as, write
from tests.engine.data.formats.in_process import replies_of

HEADER = ["prompt", "completion"]
SHEET = "xl/worksheets/sheet1.xml"


def workbook(edit=lambda book: None, **sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(stream)
    return stream.getvalue()


def archive(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in members.items():
            packed.writestr(name, content)
    return stream.getvalue()


def edited(content, old, new, member=SHEET):
    with zipfile.ZipFile(io.BytesIO(content)) as packed:
        members = {name: packed.read(name) for name in packed.namelist()}
    assert old in members[member]
    return archive(members | {member: members[member].replace(old, new)})


def read(content):
    """The rows' fields, the warnings and the faults."""
    replies = replies_of(XlsxDecoder, content)
    rows = [reply.fields for reply in replies if isinstance(reply, Record)]
    return rows, *([reply for reply in replies if isinstance(reply, kind)] for kind in (str, Fault))


def test_a_sheet_as_people_lay_it_out_reads_as_the_clean_csv_does(tmp_path):
    rows = [
        ["Our data"],
        [],
        [None, "Prompt ", None, "completion"],
        [1, "007", None, 7],
        [],
        [2, "a\nb", "x", "é"],
    ]
    entries, warnings = read_file(write(tmp_path, "upload", workbook(Data=rows)))
    clean = [{"prompt": "007", "completion": "7"}, {"prompt": "a\nb", "completion": "é"}]
    assert entries == read_file(saved_as(tmp_path, "csv", clean))[0]
    assert warnings == (
        "upload: the header is on row 3, and the text above it is skipped.",
        "upload: a cell in a column that has no name is left out. The first is A4, '1'.",
    )


def test_random_tables_come_back_as_written():
    generator = random.Random(0)
    cells = ["", "NA", "007", " a ", "1,5", "a\nb", '"q"', "<b>&amp;", "漢😀", "x_y"]
    for _ in range(10):
        names = [*HEADER, *(f"c{column}" for column in range(generator.randrange(3)))]
        rows = [
            [f"{row}?", *generator.choices(cells, k=len(names) - 1)]
            for row in range(generator.randrange(1, 9))
        ]
        expected = [dict(zip(names, row, strict=True)) for row in rows]
        assert read(workbook(Data=[names, *rows, names])) == (expected, [], [])


def test_values_become_text_and_a_warning_says_where_the_sheet_shows_them_otherwise():
    values = {
        0.1 + 0.7: "0.8",
        12345678901: "12345678901",
        True: "TRUE",
        datetime.date(2024, 1, 2): "2024-01-02",
        datetime.datetime(2024, 1, 2, 3, 4): "2024-01-02 03:04:00",
        "a_x000D_\nb_xD83D__xDE00_": "a\nb😀",
        0.5: "0.5",
    }

    def as_percentage(book):
        book["Data"]["B8"].number_format = "0%"

    rows, warnings, _ = read(workbook(as_percentage, Data=[HEADER, *(["?", value] for value in values)]))
    assert [row["completion"] for row in rows] == list(values.values())
    assert warnings == [
        "a date or time is read in ISO form. The first is B5, '2024-01-02'.",
        "a number is read without its cell's format. The first is B8, '0.5'.",
    ]


def test_a_formula_gives_its_result_and_one_without_any_is_never_trained():
    content = workbook(
        Data=[[*HEADER, "note"], ["a", "=1+1"], ["b", "=2+2"], ["c", "#N/A"], ["d", "5", "#REF!"]]
    )
    rows, warnings, faults = read(edited(content, b"<f>1+1</f>", b"<f>1+1</f><v>2</v>"))
    assert [list(row.values()) for row in rows] == [["a", "2", ""], ["d", "5", ""]]
    assert [(fault.place, fault.cause.partition(".")[0]) for fault in faults] == [
        ("row 3", "the column 'completion' holds a formula that was never calculated"),
        ("row 4", "the column 'completion' holds the error #N/A"),
    ]
    assert "The first is B3" in warnings[0]


def test_the_first_visible_sheet_with_known_fields_is_read_and_the_others_are_named():
    def hide_and_merge(book):
        book["Old"].sheet_state = "hidden"
        book["Train"].merge_cells("B2:B3")

    sheets = {title: [HEADER, ["?", title], ["!"]] for title in ("Old", "Train", "Test")}
    rows, warnings, _ = read(workbook(hide_and_merge, About=[["Read me"]], Empty=[], **sheets))
    assert [row["completion"] for row in rows] == ["Train", ""]
    assert warnings[0].startswith("only the sheet 'Train' is read, and not 'About', 'Test'.")
    assert "merged cells, such as B2:B3" in warnings[1]


def test_a_cell_in_the_farthest_corner_costs_nothing():
    def fill_the_corner(book):
        book["Data"]["A1048576"], book["Data"]["XFD1048576"] = "last", "stray"

    content = edited(workbook(fill_the_corner, Data=[HEADER, ["a", "b"]]), b'r="1048576"', b'r="9000000000"')
    assert [row["prompt"] for row in read(content)[0]] == ["a", "last"]


def test_a_wide_header_over_empty_rows_is_refused(monkeypatch):
    monkeypatch.setattr("megatune_engine.data.formats.xlsx_child._BYTES_A_CELL", 2**13)
    _, _, (fault,) = read(workbook(Data=[[f"c{column}" for column in range(300)], *[["a"]] * 9]))
    assert fault == Fault("row 5", "the table has 300 columns, and nearly all of its cells are empty", True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            lambda: archive({"mimetype": "", "content.xml": ""}),
            "OpenDocument file, such as .ods. Save it as .xlsx",
        ),
        (lambda: archive({"train.csv": "a,b"}), "ZIP archive"),
        (lambda: workbook(Data=[["prompt", "prompt"], [1, 2]]), "names 'prompt' twice"),
        (lambda: workbook(Data=[HEADER, [1, 2]])[:-30], "damaged"),
        (
            lambda: edited(workbook(Data=[HEADER]), b"</sheetData>", b" " * 2**23),
            "unpacks to more than the limit",
        ),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(content, cause):
    _, _, (fault,) = read(content())
    assert cause in fault.cause


def test_entities_that_expand_are_refused(tmp_path):
    entities = b"".join(b'<!ENTITY e%d "%s">' % (level + 1, b"&e%d;" % level * 10) for level in range(10))
    content = edited(workbook(Data=[HEADER, [1, 2]]), b"<v>2</v>", b"<v>&e10;</v>")
    content = edited(content, b"<worksheet", b'<!DOCTYPE w [<!ENTITY e0 "1">%s]><worksheet' % entities)
    with pytest.raises(DataError, match="xlsx data is damaged"):
        check_syntax(write(tmp_path, "a.xlsx", content))


def test_a_shared_string_that_looks_like_an_escape_stays_text(tmp_path):
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    content = workbook(Rows=[HEADER, ["q", "a"]])
    content = edited(content, b't="inlineStr"><is><t>a</t></is>', b't="s"><v>0</v>')
    with zipfile.ZipFile(io.BytesIO(content)) as packed:
        members = {name: packed.read(name) for name in packed.namelist()}
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    part = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
    members["[Content_Types].xml"] = members["[Content_Types].xml"].replace(b"</Types>", part.encode())
    members["xl/sharedStrings.xml"] = (
        f'<sst xmlns="{namespace}"><si><t>img_x005F_x1024_y_x000A_</t></si></sst>'
    )
    (record,) = (reply for reply in replies_of(XlsxDecoder, archive(members)) if isinstance(reply, Record))
    assert record.fields["completion"] == "img_x1024_y\n"
