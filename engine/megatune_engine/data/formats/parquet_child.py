"""The process that decodes Parquet. Its stdin is the file, and its argument is the size of the upload.

It writes pickles to stdout: a dict for each row, and then None, or else the cause of a refusal as a string.
"""

import os
import pickle
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

import psutil
import pyarrow
import pyarrow.parquet

from megatune_engine.data.formats.parquet_rows import RowConverter
from megatune_engine.data.limits import parquet_memory_limit, unpacked_limit
from megatune_engine.errors import DataError

_BATCH_ROWS = 64
_CATEGORICAL_BATCHES = 16  # to a row group
_BUFFER_BYTES = 2**20


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # to end quietly with the parent, which closes the pipe
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with os.fdopen(sys.stdout.fileno(), "wb") as replies:
        for reply in Decoder(sys.stdin.buffer, packed_bytes=int(sys.argv[1])).replies():
            replies.write(reply)


class Decoder:
    def __init__(self, stream: BinaryIO, packed_bytes: int) -> None:
        self._stream = stream
        self._packed_bytes = packed_bytes
        self._converter = RowConverter(unpacked_limit(packed_bytes))
        self._memory_limit = 0
        self._idle_bytes = psutil.Process().memory_info().data

    def replies(self) -> Iterator[bytes]:
        cause = None
        try:
            yield from self._rows()
        except DataError as error:
            cause = str(error)
        except MemoryError:
            cause = (
                f"unpacking it takes more than the limit of {self._memory_limit:,} bytes of memory. Shorten "
                "the row, or write the file with smaller row groups"
            )
        except (pyarrow.ArrowException, OSError, KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"the Parquet data is damaged or cut short ({error})"
        yield pickle.dumps(cause)

    def _rows(self) -> Iterator[bytes]:
        self._limit_memory(self._packed_bytes)
        file = pyarrow.parquet.ParquetFile(self._stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        self._idle_bytes = psutil.Process().memory_info().data  # the footer stays
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        self._converter.check_declared(groups)
        self._limit_memory(max((group.total_byte_size for group in groups), default=0))
        is_categorical = any(map(_has_categories, file.schema_arrow.types))
        for index, group in enumerate(groups):
            # Each batch of a categorical column has a copy of all the categories, so many batches are quadratic.
            batch_rows = max(_BATCH_ROWS, group.num_rows // _CATEGORICAL_BATCHES if is_categorical else 0)
            yield from self._group(file, index, batch_rows)

    def _group(self, file: pyarrow.parquet.ParquetFile, index: int, batch_rows: int) -> Iterator[bytes]:
        """If a batch is too large, the rest is read a row at a time, so that only a row can pass the limit."""
        sent = 0
        with suppress(MemoryError):
            for fields in self._decoded(file, index, batch_rows):
                yield pickle.dumps(self._converter.convert(fields))
                sent += 1
            return
        for fields in islice(self._decoded(file, index, 1), sent, None):
            yield pickle.dumps(self._converter.convert(fields))

    def _decoded(
        self, file: pyarrow.parquet.ParquetFile, index: int, batch_rows: int
    ) -> Iterator[dict[str, Any]]:
        for batch in file.iter_batches(batch_rows, row_groups=[index], use_threads=False):
            self._converter.count_decoded(batch.nbytes)
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="strict")

    def _limit_memory(self, group_bytes: int) -> None:
        self._memory_limit = parquet_memory_limit(self._packed_bytes, group_bytes)
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        with suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(resource.RLIMIT_DATA, (self._idle_bytes + self._memory_limit, hard))


def _has_categories(kind: pyarrow.DataType) -> bool:
    nested = (kind.field(index).type for index in range(kind.num_fields))
    return pyarrow.types.is_dictionary(kind) or any(map(_has_categories, nested))


if __name__ == "__main__":
    main()
