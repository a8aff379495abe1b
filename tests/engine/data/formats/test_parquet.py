import datetime
import gzip
import io
import signal

import psutil
import pyarrow
import pyarrow.parquet
import pytest

from megatune_engine.data.formats import check_syntax, open_source, records
from megatune_engine.data.limits import MAX_NESTING, MAX_ROW_CHARS, ROW_TOO_LONG, TOO_DEEP
from megatune_engine.errors import CapacityError, DataError
from tests.engine.data.files import assistant, call, read_fields, user, write


def parquet(rows):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream, row_group_size=50)
    return stream.getvalue()


def column_file(folder, column, **options):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), stream, compression="zstd", **options)
    return write(folder, "a.parquet", stream.getvalue())


def test_a_map_whose_keys_are_lists_is_refused(tmp_path):
    kind = pyarrow.map_(pyarrow.list_(pyarrow.int8()), pyarrow.int8())
    with pytest.raises(DataError, match="row 1"):
        check_syntax(column_file(tmp_path, pyarrow.array([[([1], 2)]], kind)))


def repeated(text, count):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(0, count), [text])


def one_list(values):
    return pyarrow.ListArray.from_arrays([0, len(values)], values)


@pytest.fixture
def reading(tmp_path):
    """Records that are too many for a pipe to hold, with the first one taken, and the process that sends them."""
    others = psutil.Process().children()
    with open_source(column_file(tmp_path, repeated("a" * 1000, 2000))) as source:
        rows = records(source)
        next(rows)
        (child,) = set(psutil.Process().children()) - set(others)
        yield rows, child
        rows.close()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_row_arrives_in_order(tmp_path, pack):
    rows = [{"prompt": f"{number}?", "completion": number} for number in range(170)]
    assert read_fields(write(tmp_path, "upload", pack(parquet(rows)))) == rows


def test_keys_that_only_other_rows_have_do_not_leak_into_tool_arguments(tmp_path):
    rows = [
        {"messages": [user("?"), assistant("", tool_calls=[call(arguments)])]}
        for arguments in ({"city": "Oslo"}, {"days": 3})
    ]
    assert read_fields(write(tmp_path, "a.parquet", parquet(rows))) == rows


def test_values_become_what_json_can_hold(tmp_path):
    row = {"day": datetime.date(2024, 1, 2), "text": b"caf\xc3\xa9", "image": b"\xff", "score": float("nan")}
    assert read_fields(write(tmp_path, "a.parquet", parquet([row]))) == [
        {"day": "2024-01-02", "text": "café", "image": None, "score": None}
    ]


def test_a_file_cut_short_is_refused(tmp_path):
    with pytest.raises(DataError, match="Parquet data is damaged or cut short"):
        check_syntax(write(tmp_path, "a.parquet", parquet([{"text": "a"}])[:-20]))


@pytest.mark.parametrize(
    ("values", "options"),
    [
        pytest.param(lambda: repeated("a" * 10**6, 800), {}, id="categories"),
        pytest.param(lambda: repeated("a" * 10**6, 800), {"store_schema": False}, id="dictionary"),
        pytest.param(lambda: pyarrow.nulls(3 * 10**7, pyarrow.int8()), {}, id="run"),
        pytest.param(lambda: pyarrow.repeat("a" * 10**6, 100), {"use_dictionary": False}, id="compression"),
        pytest.param(
            lambda: pyarrow.repeat("a" * 10**6, 100),
            {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
            id="shared prefix",
        ),
    ],
)
def test_a_small_file_with_a_huge_row_is_refused_within_a_memory_limit(tmp_path, values, options):
    file = column_file(tmp_path, one_list(values()), **options)
    with pytest.raises(
        DataError, match=r"row 1: unpacking it takes more than the limit of 1\d\d,\d+,\d+ bytes"
    ):
        check_syntax(file)


def test_rows_that_only_pass_the_memory_limit_together_all_arrive(tmp_path):
    texts = pyarrow.DictionaryArray.from_arrays([0] * 70 + [1] * 60, ["short", "a" * 4 * 10**6])
    with open_source(column_file(tmp_path, texts, store_schema=False)) as source:
        assert [len(record.fields["text"]) for record in records(source)] == [5] * 70 + [4 * 10**6] * 60


@pytest.mark.parametrize("letter", ["a", "漢"])
def test_a_row_may_be_as_long_as_in_any_format(tmp_path, letter):
    def of_length(length):
        stream = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.table({"text": ["short", letter * length]}), stream)
        return write(tmp_path, "a.parquet", stream.getvalue())

    assert check_syntax(of_length(MAX_ROW_CHARS - 10)) == 2
    with pytest.raises(DataError, match=f"row 2: {ROW_TOO_LONG}"):
        check_syntax(of_length(MAX_ROW_CHARS))


def test_repeats_of_a_category_count_towards_the_length_of_their_row(tmp_path):
    with pytest.raises(DataError, match=f"row 1: {ROW_TOO_LONG}"):
        check_syntax(column_file(tmp_path, one_list(repeated("a" * 10**6, 17))))


def test_a_row_that_is_nested_too_deeply_is_refused(tmp_path):
    value = "a"
    for _ in range(MAX_NESTING):
        value = {"inner": value}
    with pytest.raises(DataError, match=f"row 1: {TOO_DEEP}"):
        check_syntax(column_file(tmp_path, [value], store_schema=False))


def test_the_reader_ends_when_its_records_are_no_longer_wanted(reading):
    rows, child = reading
    rows.close()
    assert not child.is_running()


def test_the_reader_leaves_signals_to_its_parent(reading):
    rows, child = reading
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        child.send_signal(number)
    assert len(list(rows)) == 1999


def test_a_killed_reader_is_not_blamed_on_the_file(reading):
    rows, child = reading
    child.kill()
    with pytest.raises(CapacityError, match="reads Parquet was killed at row"):
        list(rows)
