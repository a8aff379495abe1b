"""Parquet, a few rows at a time."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from megatune_engine.data.formats.source import Record, Source
from megatune_engine.data.limits import MAX_ROW_CHARS, ROW_TOO_LONG, unpacked_limit

_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20


def read_parquet(source: Source) -> Iterator[Record]:
    import pyarrow  # slow to import, and most files are not Parquet
    import pyarrow.parquet

    number = unpacked = 0
    limit = unpacked_limit(source.size)
    with _seekable(source) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                unpacked += batch.nbytes
                if unpacked > limit:
                    source.findings.fail(None, f"it unpacks to more than the limit of {limit:,} bytes")
                may_be_long = batch.nbytes > MAX_ROW_CHARS
                for fields in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    if may_be_long and len(str(fields)) > MAX_ROW_CHARS:
                        source.findings.fail(f"row {number}", ROW_TOO_LONG)
                    yield Record(
                        f"row {number}", {name: _json_value(value) for name, value in fields.items()}
                    )
        except (pyarrow.ArrowException, OSError, KeyError, ValueError, OverflowError) as error:
            source.findings.fail(f"row {number + 1}", f"the Parquet data is damaged or cut short ({error})")


@contextmanager
def _seekable(source: Source) -> Iterator[BinaryIO]:
    """Parquet is read out of order, which gzip cannot do."""
    if source.gzipped:
        with tempfile.TemporaryFile() as unpacked:
            unpacked.writelines(source.chunks())
            yield cast(BinaryIO, unpacked)
    else:
        with source.binary() as stream:
            yield stream


def _json_value(value: Any) -> Any:
    """As JSON would hold it. A struct has every key of every row, so its null keys were never written."""
    if isinstance(value, dict):
        return {str(key): _json_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_json_value(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, bytes):
        return _text_in(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _text_in(value: bytes) -> str | None:
    """Some writers store text as bytes. Other bytes, such as an image, cannot be trained on."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return None
