import datetime
import gzip
import io

import pyarrow
import pyarrow.parquet
import pytest

from megatune_engine.data.formats import check_syntax
from megatune_engine.errors import DataError
from tests.engine.data.files import assistant, call, read_fields, user, write


def parquet(rows):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream, row_group_size=50)
    return stream.getvalue()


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
