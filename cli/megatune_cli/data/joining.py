"""Makes one file of several shards, for the fields of the API that take only one."""

import codecs
import gzip
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatune_cli.data.shards import format_of
from megatune_cli.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

_GZIP_MAGIC = b"\x1f\x8b"


def join(shards: Sequence[Path], folder: Path) -> Path:
    """The same shards always give the same bytes, so the result too is uploaded only once."""
    first, *others = shards
    if not others:
        return first
    formats = {format_of(shard.name) for shard in shards}
    stem = f"{first.name.partition('.')[0]}-and-{len(others)}-more"
    if formats <= {"jsonl", "ndjson"}:
        _join_lines(shards, target := folder / f"{stem}.jsonl")
    elif formats <= {"parquet", "arrow"}:
        _join_tables(shards, target := folder / f"{stem}.parquet")
    else:
        raise InputError(
            f"Held-out data must be one file, and {first} is one of {len(shards)}. Only JSONL, Parquet and Arrow "
            "shards are joined for you: join these yourself, or give one of them."
        )
    return target


def _join_lines(shards: Sequence[Path], target: Path) -> None:
    with target.open("wb") as joined:
        for shard in shards:
            with shard.open("rb") as raw:
                stream = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP_MAGIC) else raw
                try:
                    head = stream.read(len(codecs.BOM_UTF32))
                    if b"\0" in head:
                        raise InputError(f"{shard} is not UTF-8, so it cannot be joined to the other shards.")
                    joined.write(head.removeprefix(codecs.BOM_UTF8))
                    shutil.copyfileobj(stream, joined)
                except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                    raise InputError(f"{shard} is damaged: {error}.") from None
            joined.write(b"\n")


def _join_tables(shards: Sequence[Path], target: Path) -> None:
    import pyarrow as pa  # slow to import
    import pyarrow.parquet

    shard = shards[0]
    try:
        with pyarrow.parquet.ParquetWriter(target, schema := _open(shard).schema) as joined:
            for shard in shards:
                if not (reader := _open(shard)).schema.equals(schema):
                    raise InputError(f"{shard} has other columns than {shards[0]}, so they cannot be joined.")
                for batch in reader:
                    joined.write_batch(batch)
    except pa.ArrowException as error:
        raise InputError(f"{shard} cannot be read: {error}") from None


def _open(shard: Path) -> "pa.RecordBatchReader":
    import pyarrow as pa
    import pyarrow.parquet

    if format_of(shard.name) == "parquet":
        file = pyarrow.parquet.ParquetFile(shard)
        return pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches())
    source = pa.memory_map(str(shard))
    # `datasets` writes Arrow's stream format. Its file format is the same after a signature.
    source.seek(8 if source.read(6) == b"ARROW1" else 0)
    return pa.ipc.open_stream(source)
