import csv
import io
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.data.fields.names import normalize_name
from megatune_engine.data.formats import check_syntax, open_source, records, tables
from megatune_engine.data.layouts import check_layout, stray_labels
from megatune_engine.data.limits import MAX_COLUMN_NAME_CHARS, MAX_COLUMNS
from megatune_engine.errors import DataError
from tests.engine.data.files import read_fields, read_records, write

ROWS = [{"question": "Code, please", "answer": "007"}, {"question": "Namibia?", "answer": "NA"}]
CELLS = st.text('ab ,;|\t\n"é', min_size=1, max_size=8).map(lambda cell: cell + "x")


@pytest.mark.parametrize(
    "text",
    [
        'question,answer\n"Code, please",007\nNamibia?,NA\n',
        "question;answer\nCode, please;007\nNamibia?;NA\n",
        "sep=;\nquestion;answer\nCode, please;007\nNamibia?;NA\n",
        "question|answer\nCode, please|007\nNamibia?|NA\n",
        'Export, March\nQuestion\n\nquestion,answer\n"Code, please",007\nNamibia?,NA\n',
        "Support log;\n;\nquestion;answer\nCode, please;007\n;\nNamibia?;NA\n",
        'question, answer\n"Code, please", "007"\nNamibia?, NA\n',
        ',question,answer,\n0,"Code, please",007,\n1,Namibia?,NA,\n',
        'question,answer\n"Code, please",007\n\ufeffquestion,answer\nNamibia?,NA\n',
    ],
)
def test_spreadsheet_habits_change_nothing_and_cells_stay_text(tmp_path, text):
    assert read_fields(write(tmp_path, "a.csv", text)) == ROWS


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), delimiter=st.sampled_from(",;\t"))
def test_any_cells_survive(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("left", "right"), *rows])
    file = write(tmp_path_factory.getbasetemp(), "a.csv", text.getvalue())
    assert read_fields(file, ["left", "right"]) == [{"left": left, "right": right} for left, right in rows]


@pytest.mark.parametrize("title", ["", "Tickets\n", "Tickets;;\n\n"])
def test_a_header_of_unknown_names_is_found_by_its_shape(tmp_path, title):
    text = title + "ticket;team;day\nLate, again;post;1\nLost;bank;2\n"
    assert read_fields(write(tmp_path, "a.csv", text))[0] == {
        "ticket": "Late, again",
        "team": "post",
        "day": "1",
    }


def test_a_row_that_holds_field_names_is_not_taken_for_the_header(tmp_path):
    text = "word,kind\nquestion,noun\nanswer,verb\n"
    assert check_syntax(write(tmp_path, "a.csv", text)) == 2


def test_a_single_column_needs_no_quotes(tmp_path):
    assert read_fields(write(tmp_path, "a.csv", "text\nHello, world\n")) == [{"text": "Hello, world"}]


def test_a_skipped_title_is_reported(tmp_path):
    with open_source(write(tmp_path, "a.csv", "Tickets\nquestion,answer\na,b\n")) as source:
        assert len(list(records(source))) == 1
    assert "the header is on line 2" in source.findings.warnings()[0]


def test_a_line_break_in_a_cell_is_kept_and_counted(tmp_path):
    records = read_records(write(tmp_path, "a.csv", 'question,answer\r\n"one\r\ntwo",a\r\nthree,b\r\n'))
    assert [(r.place, r.fields["question"]) for r in records] == [("line 2", "one\ntwo"), ("line 4", "three")]


def test_quotes_in_a_tsv_file_are_text_where_they_cannot_be_quoting(tmp_path):
    file = write(tmp_path, "a.tsv", 'question\tanswer\n"Hi" she said\t"ok\nNext\t5" nail\n')
    assert read_fields(file) == [
        {"question": '"Hi" she said', "answer": '"ok'},
        {"question": "Next", "answer": '5" nail'},
    ]


@pytest.mark.parametrize("name", ["excel.txt", "upload"])
def test_a_table_is_recognised_under_another_name(tmp_path, name):
    assert read_fields(write(tmp_path, name, "question\tanswer\nCode, please\t007\nNamibia?\tNA\n")) == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("question,answer\nCode, please,007\n", "line 2: 3 cells under a header of 2"),
        ('question,answer\na,b\n"open,c\nd,e\n', "line 3: a quote is never closed"),
        ("question,answer,answer\na,b,c\n", "line 1: the header names 'answer' twice"),
        ("question,answer\n", "has no rows"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        check_syntax(write(tmp_path, "a.csv", text))


def wide_table(folder, names, *rows):
    return write(folder, "a.csv", "\n".join([",".join(["question", "answer", *names]), *rows]))


def numbered(count):
    return [f"c{number}" for number in range(count)]


def test_a_short_row_copies_nothing_of_a_wide_header(tmp_path):
    with open_source(wide_table(tmp_path, numbered(16_000), *["a,b"] * 100)) as source:
        rows = records(source)
        next(rows)
        tracemalloc.start()
        fields = next(rows).fields
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert fields == {"question": "a", "answer": "b"}
    assert peak < 16_000  # a copy takes 8 bytes a column


def test_each_name_of_the_widest_table_is_normalized_once(tmp_path):
    file = wide_table(tmp_path, numbered(MAX_COLUMNS - 2), *[",".join("a" * MAX_COLUMNS)] * 3)
    normalize_name.cache_clear()
    assert len(check_layout(file, "supervised", {})) == MAX_COLUMNS
    assert normalize_name.cache_info().misses < 1.1 * MAX_COLUMNS


def test_a_reply_is_read_once_for_any_number_of_labels(tmp_path, monkeypatch):
    texts = []
    monkeypatch.setattr(stray_labels, "as_flag", texts.append)
    names = ["label" + "_" * count for count in range(50)]
    check_layout(wide_table(tmp_path, names, "a,reply" + ",7" * 50), "supervised", {})
    assert texts == ["reply"]


@pytest.mark.parametrize(
    ("names", "limit", "cause"),
    [
        (
            lambda count: numbered(count - 2),
            MAX_COLUMNS,
            "the header has 16,385 columns, and the limit is 16,384",
        ),
        (
            lambda length: ["n" * length],
            MAX_COLUMN_NAME_CHARS,
            "the column name 'n+... is longer than the limit",
        ),
    ],
)
def test_a_header_past_a_limit_is_refused(tmp_path, names, limit, cause):
    assert check_syntax(wide_table(tmp_path, names(limit), "a,b")) == 1
    with pytest.raises(DataError, match=f"line 1: {cause}"):
        check_syntax(wide_table(tmp_path, names(limit + 1), "a,b"))


def test_a_row_of_many_lines_is_refused_before_it_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROW_CHARS", 100)
    assert check_syntax(wide_table(tmp_path, [], *['a,"' + "b\n" * 48 + '"'] * 3)) == 3
    with pytest.raises(DataError, match=r"line 3: longer than the limit .* or a quote is never closed"):
        check_syntax(wide_table(tmp_path, [], "a,b", '"\n",' * 30 + '"malformed" end'))


@pytest.mark.parametrize("delimiter", ["\t", ";", "|"])
def test_a_comma_in_every_row_does_not_turn_an_unknown_header_into_a_title(tmp_path, delimiter):
    text = "ask/say\nWhere?/Here, look\nWhen?/Now, please\n".replace("/", delimiter)
    assert read_fields(write(tmp_path, "a.csv", text)) == [
        {"ask": "Where?", "say": "Here, look"},
        {"ask": "When?", "say": "Now, please"},
    ]
