import json
import math
from contextlib import suppress

import ijson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.data.formats import check_syntax, json_rows
from megatune_engine.data.json_values import as_text
from megatune_engine.data.limits import MAX_BLANK_LINES, MAX_NESTING, MAX_ROW_CHARS
from megatune_engine.errors import DataError
from tests.engine.data.files import jsonl, read_fields, read_records, write

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
ROWS = st.lists(st.dictionaries(st.text(max_size=4), VALUES, max_size=3), min_size=1, max_size=4)
WRITERS = [
    jsonl,
    json.dumps,
    lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows if row) or "{}",
]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(rows=ROWS, chunk=st.integers(1, 30))
def test_rows_survive_every_json_form_wherever_a_chunk_ends(tmp_path_factory, rows, chunk):
    rows = [{"id": number, **row} for number, row in enumerate(rows)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_CHARS", chunk)
        for writer in WRITERS:
            assert read_fields(write(tmp_path_factory.getbasetemp(), "a.json", writer(rows))) == rows


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    name=st.sampled_from(["a.jsonl", "a.csv", "a.tsv", "a.txt", "upload"]),
    content=st.binary(max_size=30) | st.text('[]{}",:;\t\n\\u1 tPAR', max_size=30).map(str.encode),
)
def test_any_bytes_give_rows_or_a_data_error(tmp_path_factory, name, content):
    with suppress(DataError):
        assert check_syntax(write(tmp_path_factory.getbasetemp(), name, content)) > 0


def test_only_a_newline_ends_a_line(tmp_path):
    rows = [{"text": "one\u2028two\u2029three\x85four"}]
    assert read_fields(write(tmp_path, "a.jsonl", jsonl(rows))) == rows


def test_joined_files_read_as_one(tmp_path):
    joined = '\ufeff{"a": 1}\ufeff{"a": 2}\n\ufeff{"a": 3},\n'
    assert read_fields(write(tmp_path, "a.jsonl", joined)) == [{"a": 1}, {"a": 2}, {"a": 3}]


def test_content_outranks_the_extension(tmp_path):
    assert read_fields(write(tmp_path, "a.txt", '{"a": 1}\n')) == [{"a": 1}]
    assert read_fields(write(tmp_path, "a.jsonl", '[{"a": 1}]')) == [{"a": 1}]


def test_several_errors_come_at_once_with_their_lines(tmp_path):
    lines = ['{"a": ', '{"a": 1}', "", "[1]", '{"a": "\\ud83d"}', '{"a": 1, "a": 2}', "{'a': 1}"]
    with pytest.raises(DataError) as caught:
        check_syntax(write(tmp_path, "a.jsonl", "\n".join(lines)))
    assert str(caught.value).splitlines() == [
        "a.jsonl, line 1: not valid JSON at column 6: expecting value, but the text ends.",
        "a.jsonl, line 4: a row must be a JSON object, not a list.",
        "a.jsonl, line 5: \\ud83d is half of a character, as when an emoji is cut in two.",
        "a.jsonl, line 6: the key 'a' appears twice in one object, with different values.",
        "a.jsonl, line 7: not valid JSON at column 2: expecting property name enclosed in double quotes, at "
        "\"'a': 1}\".",
    ]


def test_checking_stops_after_ten_errors(tmp_path):
    with pytest.raises(DataError, match=r"line 10: .*\nChecking stopped after 10 errors"):
        check_syntax(write(tmp_path, "a.jsonl", "7\n" * 1000))


def test_an_array_gives_the_line_of_each_row_and_of_a_fault(tmp_path):
    text = '[\n {"a":\n 1},\n {"a": 2}\n]'
    assert [r.place for r in read_records(write(tmp_path, "a.json", text))] == [
        "line 2 (row 1)",
        "line 4 (row 2)",
    ]
    with pytest.raises(DataError, match="line 3: not valid JSON"):
        check_syntax(write(tmp_path, "a.json", text.replace("1", "one")))
    with pytest.raises(DataError, match="never closed"):
        check_syntax(write(tmp_path, "a.json", text.removesuffix("]")))


@pytest.mark.parametrize("spelling", ["2.5e-3", "1e5", "0.00000012"])
def test_an_array_keeps_the_spelling_of_a_number_which_ijson_loses(tmp_path, spelling):
    content = f'[{{"a": {spelling}}}]'.encode()
    (row,) = read_fields(write(tmp_path, "a.json", content))
    assert as_text(row["a"]) == spelling
    assert str(next(ijson.items(content, "item.a"))) != spelling


@pytest.mark.parametrize(
    ("content", "values"),
    [
        (b'[{"a": NaN}, {"a": Infinity}]', [None, math.inf]),
        (b'[{"a": "one\ttwo"}]', ["one\ttwo"]),
        (b'[{"a": 1}, {"a": 2},]', [1, 2]),
        (b'[{"a": 1}]\xef\xbb\xbf[{"a": 2}]\x1a', [1, 2]),
    ],
    ids=["nan", "raw tab", "last comma", "joined files"],
)
def test_arrays_that_ijson_refuses_are_read(tmp_path, content, values):
    assert [row["a"] for row in read_fields(write(tmp_path, "a.json", content))] == values
    with pytest.raises(ijson.JSONError):
        list(ijson.items(content, "item", multiple_values=True))


def test_an_array_with_half_an_emoji_is_refused_where_ijson_would_replace_it(tmp_path):
    content = b'[{"a": "whole"},\n{"a": "cut \\ud83d"}]'
    with pytest.raises(DataError, match=r"line 2: \\ud83d is half of a character"):
        check_syntax(write(tmp_path, "a.json", content))
    assert list(ijson.items(content, "item.a")) == ["whole", "cut ?"]


@pytest.mark.parametrize("form", ["{}\n", "[{}]"])
def test_limits_hold_exactly(tmp_path, form):
    def check(row):
        return check_syntax(write(tmp_path, "a.json", form.format(row)))

    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    def long(length):
        return '{"a":"' + "x" * (length - 8) + '"}'

    assert check(nested(MAX_NESTING)) == check(long(MAX_ROW_CHARS)) == 1
    for depth in (MAX_NESTING + 1, 100_000):
        with pytest.raises(DataError, match="nested deeper"):
            check(nested(depth))
    with pytest.raises(DataError, match="longer than the limit"):
        check(long(MAX_ROW_CHARS + 1))
    with pytest.raises(DataError, match="too many digits"):
        check('{"a":' + "9" * 5000 + "}")


def test_endless_blank_lines_are_refused(tmp_path):
    with pytest.raises(DataError, match="blank lines in a row"):
        check_syntax(write(tmp_path, "a.jsonl", '{"a": 1}\n' + "\n" * (MAX_BLANK_LINES + 1)))
