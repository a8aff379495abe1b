"""The child's end of `child_process.py`. Its stdin is the file, and it writes its replies to stdout, pickled.

Its arguments are the format's name, the size of the upload, and the names that mark a header, as JSON.
"""

import json
import os
import pickle
import resource
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, ClassVar

import psutil

from megatune_engine.data.findings import Fault
from megatune_engine.data.formats.row_converter import RowConverter
from megatune_engine.data.formats.source import Record
from megatune_engine.data.limits import decoding_memory_limit, unpacked_limit
from megatune_engine.errors import DataError

Reply = Record | Fault | str  # text is a warning. The last reply is a fatal Fault, or else None


class Decoder(ABC):
    memory_advice: ClassVar[str]

    def __init__(self, stream: BinaryIO, packed_bytes: int, names: set[str]) -> None:
        self.stream, self.packed_bytes, self.names = stream, packed_bytes, names
        self.converter = RowConverter(unpacked_limit(packed_bytes))
        self.place: str | None = None  # where an error would be reported
        self._memory_refusal = ""  # written beforehand, as there may be no memory to write it in
        self.count_memory_from_here()

    @abstractmethod
    def decode(self) -> Iterator[Reply]:
        """To refuse the file, raise a DataError with the cause. The parent adds the file's name."""

    def replies(self, kind: str) -> Iterator[bytes]:
        cause = None
        try:
            yield from map(pickle.dumps, self.decode())
        except DataError as error:
            cause = str(error)
        except MemoryError:
            cause = self._memory_refusal
        except Exception as error:  # on a damaged file, these libraries raise nearly anything
            cause = f"the {kind} data is damaged or cut short ({str(error)[:300]})"
        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        set_limit(resource.RLIMIT_DATA, hard_limit)  # makes room for the last reply
        yield pickle.dumps(cause and Fault(self.place, cause, fatal=True))

    def count_memory_from_here(self) -> None:
        self._idle_bytes = psutil.Process().memory_info().data

    def limit_memory(self, largest_part: int) -> None:
        """`largest_part` is the most bytes that must be unpacked in one piece."""
        limit = decoding_memory_limit(self.packed_bytes, largest_part)
        self._memory_refusal = (
            f"unpacking it takes more than the limit of {limit:,} bytes of memory. {self.memory_advice}"
        )
        set_limit(resource.RLIMIT_DATA, self._idle_bytes + limit)


def set_limit(kind: int, value: int) -> None:
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def serve(decoders: dict[str, type[Decoder]]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # to end quietly with the parent, which closes the pipe
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    kind, packed_bytes, names = sys.argv[1:]
    decoder = decoders[kind](sys.stdin.buffer, int(packed_bytes), set(json.loads(names)))
    with os.fdopen(sys.stdout.fileno(), "wb") as replies:
        replies.writelines(decoder.replies(kind))
