import gzip
import io
import random

import datasets
import pyarrow
import pyarrow.ipc
import pytest

from megatune_engine.data.findings import Fault
from megatune_engine.data.formats import Record, check_syntax, is_compressed
from megatune_engine.data.formats.columnar_child import ArrowDecoder
from megatune_engine.errors import DataError
from megatune_engine.spec import DataFile
from tests.engine.data.files import assistant, call, read_fields, user, write
from tests.engine.data.formats.in_process import replies_of

ROWS = [{"prompt": f"{number}?", "completion": number} for number in range(170)]


def arrow(table, new=pyarrow.ipc.new_stream, compression=None):
    stream, options = io.BytesIO(), pyarrow.ipc.IpcWriteOptions(compression=compression)
    with new(stream, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=100 if len(table) < 1000 else None)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("new", "pack"), [(pyarrow.ipc.new_file, bytes), (pyarrow.ipc.new_stream, gzip.compress)]
)
def test_every_row_arrives_in_order(tmp_path, new, pack):
    file = write(tmp_path, "upload", pack(arrow(pyarrow.Table.from_pylist(ROWS), new, "lz4")))
    assert read_fields(file) == ROWS
    assert is_compressed(file.path)


def test_what_datasets_saves_reads_as_datasets_reads_it_in_both_formats(tmp_path):
    rows = [
        {
            "messages": [user("?"), assistant("", tool_calls=[call({"city": None})])],
            "more": {"a": [1.5]},
            "label": 1,
        },
        {"messages": [user("Hi"), assistant("Yo")], "more": {"a": "text"}, "label": -1},
    ]
    json, label = datasets.Json(), datasets.ClassLabel(names=["lost_card", "refund"])
    features = datasets.Features(messages=datasets.List(json), more={"a": json}, label=label)
    dataset = datasets.Dataset.from_list(rows, features=features)
    dataset.save_to_disk(tmp_path)
    dataset.to_parquet(tmp_path / "rows.parquet")
    expected = [dataset[0] | {"label_name": "refund"}, dataset[1] | {"label_name": None}]
    for path in (*tmp_path.glob("*.arrow"), tmp_path / "rows.parquet"):
        assert read_fields(DataFile(path, path.name)) == expected


def test_a_small_file_with_a_huge_batch_is_refused_within_a_memory_limit(tmp_path):
    column = pyarrow.repeat("a" * 10**6, 99)
    wide = pyarrow.table({"text": column, "again": column})
    with pytest.raises(
        DataError, match=r"row 1: unpacking it takes more than the limit of 1\d\d,\d+,\d+ bytes"
    ):
        check_syntax(write(tmp_path, "a.arrow", arrow(wide, compression="zstd")))


def test_billions_of_rows_that_take_no_bytes_are_refused_before_the_first():
    (fault,) = replies_of(ArrowDecoder, arrow(pyarrow.table({"text": pyarrow.nulls(2**30)})))
    assert fault.cause.startswith("the file unpacks to more than the limit")


def test_an_offset_that_points_outside_the_file_is_not_followed():
    content = arrow(pyarrow.table({"text": ["abc", "defg", "h"]}))
    offsets = b"".join(each.to_bytes(4, "little") for each in (0, 3, 7, 8))
    (fault,) = replies_of(ArrowDecoder, content.replace(offsets, offsets[:4] + b"\0\0\0\x70" + offsets[8:]))
    assert "damaged" in fault.cause


def test_a_stream_that_is_cut_anywhere_in_a_batch_gives_true_rows_and_then_a_refusal():
    content, generator = arrow(pyarrow.Table.from_pylist(ROWS)), random.Random(0)
    for _ in range(50):
        *rows, last = replies_of(ArrowDecoder, content[: generator.randrange(5, len(content) - 8) | 1])
        assert isinstance(last, Fault)
        assert rows == [Record(f"row {number + 1}", row) for number, row in enumerate(ROWS[: len(rows)])]
