"""The process that decodes Parquet and Arrow."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from megatune_engine.data.findings import excerpt
from megatune_engine.data.formats.decoder import Decoder, serve
from megatune_engine.data.formats.source import Record
from megatune_engine.data.json_values import decode_embedded

_BATCH_ROWS = 64
_CATEGORICAL_BATCHES = 16  # in each row group that has a categorical column
_BUFFER_BYTES = 2**20
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_RATIO = 10  # a batch does not say how large it unpacks. Text compresses by less than this

_Fields = dict[str, Any]


class _ColumnarDecoder(Decoder):
    def start(self, schema: pyarrow.Schema) -> None:
        self._sent, self.place = 0, "row 1"
        self._class_names = _class_names(schema)
        self._json_columns = {
            field.name: field.type for field in schema if _contains(field.type, pyarrow.JsonType)
        }

    def records(self, decode: Callable[[int], Iterator[_Fields]], batch_rows: int) -> Iterator[Record]:
        """If a batch runs out of memory, the rest is read row by row. So only a single row can exceed the limit."""
        before = self._sent
        with suppress(MemoryError):
            yield from map(self._record, decode(batch_rows))
            return
        yield from map(self._record, islice(decode(1), self._sent - before, None))

    def _record(self, fields: _Fields) -> Record:
        for column, names in self._class_names.items():
            fields[f"{column}_name"] = names.get(fields[column])
        row = self.converter.convert(fields)
        for column, kind in self._json_columns.items():
            row[column] = _with_json_decoded(row[column], kind, column)
        record = Record(f"row {self._sent + 1}", row)
        self._sent += 1
        self.place = f"row {self._sent + 1}"
        return record


class ParquetDecoder(_ColumnarDecoder):
    memory_advice = "Shorten the row, or write the file with smaller row groups"

    def decode(self) -> Iterator[Record]:
        self.limit_memory(self.packed_bytes)
        file = pyarrow.parquet.ParquetFile(self.stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        self.start(file.schema_arrow)
        self.count_memory_from_here()  # the footer stays in memory, and does not count against the rows
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        self.converter.check_declared(values, sum(group.total_byte_size for group in groups))
        self.limit_memory(max((group.total_byte_size for group in groups), default=0))
        is_categorical = any(_contains(kind, pyarrow.DictionaryType) for kind in file.schema_arrow.types)
        for index, group in enumerate(groups):
            # Each batch of a categorical column has a copy of all the categories, so many batches are quadratic.
            batch_rows = max(_BATCH_ROWS, group.num_rows // _CATEGORICAL_BATCHES if is_categorical else 0)
            yield from self.records(partial(self._decoded, file, index), batch_rows)

    def _decoded(self, file: pyarrow.parquet.ParquetFile, index: int, batch_rows: int) -> Iterator[_Fields]:
        for batch in file.iter_batches(batch_rows, row_groups=[index], use_threads=False):
            self.converter.count_decoded(batch.nbytes)
            yield from _rows_of(batch, _BATCH_ROWS)


class ArrowDecoder(_ColumnarDecoder):
    memory_advice = "Shorten the row, or write the file with smaller batches"

    def decode(self) -> Iterator[Record]:
        self.limit_memory(_ARROW_RATIO * self.packed_bytes)
        values = 0
        for batch in self._batches():
            values += batch.num_rows * max(1, batch.num_columns)  # nulls and runs take no bytes
            self.converter.check_declared(values, 0)
            self.converter.count_decoded(batch.get_total_buffer_size())
            batch.validate(full=True)  # its offsets are used as the file gives them, and could point anywhere
            yield from self.records(partial(_rows_of, batch), _BATCH_ROWS)

    def _batches(self) -> Iterator[pyarrow.RecordBatch]:
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        self.stream.seek(0)
        is_file = self.stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
        self.stream.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(self.stream, options=options)
        self.start(reader.schema)
        return map(reader.get_batch, range(reader.num_record_batches)) if is_file else iter(reader)


def _rows_of(batch: pyarrow.RecordBatch, rows_at_once: int) -> Iterator[_Fields]:
    for start in range(0, len(batch), rows_at_once):
        yield from batch.slice(start, rows_at_once).to_pylist(maps_as_pydicts="strict")


def _class_names(schema: pyarrow.Schema) -> dict[str, dict[int, str]]:
    """`datasets` stores a `ClassLabel` column as numbers, and their names in the schema's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: dict(enumerate(features[column]["names"]))
            for column, kind in zip(schema.names, schema.types, strict=True)
            if pyarrow.types.is_integer(kind)
            and features.get(column, {}).get("_type") == "ClassLabel"
            and f"{column}_name" not in schema.names
        }
    except (AttributeError, KeyError, TypeError, ValueError):  # another program wrote the file
        return {}


def _with_json_decoded(value: Any, kind: pyarrow.DataType, column: str) -> Any:
    """`datasets` stores values of mixed shapes, such as messages with and without calls, in Arrow's JSON type."""
    if isinstance(kind, pyarrow.JsonType) and value is not None:
        return decode_embedded(value, f"the column {excerpt(column)}")
    if isinstance(kind, pyarrow.StructType) and value:
        return {key: _with_json_decoded(item, kind.field(key).type, column) for key, item in value.items()}
    if isinstance(value, list) and kind.num_fields == 1:
        return [_with_json_decoded(item, kind.field(0).type, column) for item in value]
    return value


def _contains(kind: pyarrow.DataType, wanted: type) -> bool:
    nested = (kind.field(index).type for index in range(kind.num_fields))
    return isinstance(kind, wanted) or any(_contains(each, wanted) for each in nested)


if __name__ == "__main__":
    serve({"Parquet": ParquetDecoder, "Arrow": ArrowDecoder})
