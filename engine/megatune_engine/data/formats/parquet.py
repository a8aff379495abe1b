"""Parquet, decoded by a child process whose memory is limited.

A few bytes of Parquet can stand for gigabytes: by a dictionary, a shared prefix, a run or compression. The footer
does not give a row's size, and pyarrow builds a whole row before it can be measured. Only a limit on the process
holds for every encoding.
"""

import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import IO, cast

from megatune_engine.data.formats.source import Record, Source
from megatune_engine.errors import CapacityError

# A terminal or a scheduler sends these to the whole process group, and the parent decides what they mean.
_GROUP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def read_parquet(source: Source) -> Iterator[Record]:
    with _seekable(source) as stream, _decoding(stream, source.size) as child:
        for number in count(1):
            place = f"row {number}"
            try:
                reply = pickle.load(cast(IO[bytes], child.stdout))
            except (EOFError, pickle.UnpicklingError):
                if child.wait() == -signal.SIGKILL:
                    raise CapacityError(
                        f"The process that reads Parquet was killed at {place}. The machine may have run out "
                        "of memory: free some, and try again."
                    ) from None
                source.findings.fail(
                    place, "the Parquet reader crashed. The data is damaged, or too large to unpack"
                )
            if reply is None:
                return
            if isinstance(reply, str):
                source.findings.fail(place, reply)
            yield Record(place, reply)


@contextmanager
def _seekable(source: Source) -> Iterator[IO[bytes]]:
    """Parquet is read out of order, which gzip cannot do."""
    if source.gzipped:
        with tempfile.TemporaryFile() as unpacked:
            unpacked.writelines(source.chunks())
            yield unpacked
    else:
        with source.binary() as stream:
            yield stream


@contextmanager
def _decoding(stream: IO[bytes], packed_bytes: int) -> Iterator[subprocess.Popen[bytes]]:
    """The child shares the file's position, so `Source.position` follows its reading."""
    stream.seek(0, io.SEEK_END)  # empties the buffer, which would not follow
    with _start(stream, packed_bytes) as child:
        try:
            yield child
        finally:
            child.kill()


def _start(stream: IO[bytes], packed_bytes: int) -> subprocess.Popen[bytes]:
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "ARROW_DEFAULT_MEMORY_POOL": "system",  # the others reserve memory ahead, which the limit counts
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", "-m", f"{__name__}_child", str(packed_bytes)]
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)  # the child keeps this mask
    try:
        return subprocess.Popen(command, stdin=stream, stdout=subprocess.PIPE, env=environment)
    except OSError as error:
        raise CapacityError(f"The process that reads Parquet cannot start: {error.strerror}.") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
