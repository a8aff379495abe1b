"""Parquet, Arrow and xlsx, each decoded by a child process whose memory is limited.

A few bytes of them can stand for gigabytes: by a dictionary, a shared prefix, a run or compression. The file does
not give a row's size, and the libraries build a whole row before it can be measured. Only a limit on the process
holds for every encoding. `decoder.py` is the child's end.
"""

import io
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, cast

from megatune_engine.data.findings import Fault
from megatune_engine.data.formats.source import Record, Source
from megatune_engine.errors import CapacityError

# A terminal or a scheduler sends these to the whole process group, and the parent decides what they mean.
_GROUP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_CHILDREN = {"Parquet": "columnar_child", "Arrow": "columnar_child", "xlsx": "xlsx_child"}


def read_in_child(source: Source, kind: str, names: Collection[str]) -> Iterator[Record]:
    """`names` are the normalized field names that mark a table's header."""
    place = "row 1"  # the latest that is known
    with (
        _seekable(source) as stream,
        _decoding(stream, kind, [str(source.size), json.dumps(sorted(names))]) as child,
    ):
        while True:
            try:
                reply = pickle.load(cast(IO[bytes], child.stdout))
            except (EOFError, pickle.UnpicklingError):
                if child.wait() == -signal.SIGKILL:
                    raise CapacityError(
                        f"The process that reads {kind} was killed at {place}. The machine may have run out "
                        "of memory: free some, and try again."
                    ) from None
                source.findings.fail(
                    place, f"the {kind} reader crashed. The data is damaged, or too large to unpack"
                )
            match reply:
                case Record():
                    place = reply.place
                    yield reply
                case Fault():
                    source.findings.add(reply)
                case str():
                    source.findings.warn(reply)
                case _:
                    return


@contextmanager
def _seekable(source: Source) -> Iterator[IO[bytes]]:
    """These formats are read out of order, which gzip cannot do."""
    if source.gzipped:
        with tempfile.TemporaryFile() as unpacked:
            unpacked.writelines(source.chunks())
            yield unpacked
    else:
        with source.binary() as stream:
            yield stream


@contextmanager
def _decoding(stream: IO[bytes], kind: str, arguments: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """The child shares the file's position, so `Source.position` follows its reading."""
    stream.seek(0, io.SEEK_END)  # empties the buffer, which would not follow
    with _start(stream, kind, arguments) as child:
        try:
            yield child
        finally:
            child.kill()


def _start(stream: IO[bytes], kind: str, arguments: list[str]) -> subprocess.Popen[bytes]:
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "ARROW_DEFAULT_MEMORY_POOL": "system",  # the others reserve memory ahead, which the limit counts
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", "-m", f"{__package__}.{_CHILDREN[kind]}", kind, *arguments]
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)  # the child keeps this mask
    try:
        return subprocess.Popen(command, stdin=stream, stdout=subprocess.PIPE, env=environment)
    except OSError as error:
        raise CapacityError(f"The process that reads {kind} cannot start: {error.strerror}.") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
