"""Reads and writes safetensors files a tensor at a time.

The library holds the GIL while it reads, and writes only whole files from memory. Here threads overlap their
I/O, and a file is hashed as it is written.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatune_engine.errors import ModelError
from megatune_engine.reports import SavedFile
from megatune_engine.system import host_memory

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8  # of the number that opens a file and gives its header's length
_SYNC_BYTES = 128 * 2**20  # keeps the disk busy from the start, and unwritten pages few


@dataclass(frozen=True)
class TensorHeader:
    shape: torch.Size
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


@dataclass(frozen=True)
class StoredTensor(TensorHeader):
    path: Path
    offset: int

    def read(self) -> Tensor:
        # On ordinary pages, faulting the tensor in costs about as much as reading it.
        tensor = host_memory.allocate(self.shape.numel(), self.dtype).view(self.shape)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(_raw(tensor)) != self.bytes:
                raise ModelError(f"{self.path.name} was cut short while it was being read.", param="model")
        return tensor


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "pt", backend="pread"), path.open("rb") as file:  # the library checks the header
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            entries = json.loads(file.read(length))
    except FileNotFoundError as error:
        raise ModelError(f"{path.name} is missing.", param="model") from error
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path.name} is damaged: {error}.", param="model") from error
    entries.pop("__metadata__", None)
    tensors = {}
    for key, entry in entries.items():
        offset = _LENGTH_BYTES + length + entry["data_offsets"][0]
        tensors[key] = StoredTensor(
            torch.Size(entry["shape"]), dtype_named(entry["dtype"], key), path, offset
        )
    return tensors


def dtype_named(name: str, key: str) -> torch.dtype:
    """The dtype that a header calls `name`, for the tensor `key`."""
    if name not in _DTYPES:
        raise ModelError(f"{key} is stored as {name}, which cannot be read.", param="model")
    return _DTYPES[name]


def write_tensors(path: Path, headers: Mapping[str, TensorHeader], pieces: Iterable[Tensor]) -> SavedFile:
    """Writes and syncs a file. `pieces` are flat runs of its tensors, in the order and dtypes of `headers`."""
    opening = _encode(headers)
    size = len(opening) + sum(header.bytes for header in headers.values())
    digest = hashlib.sha256()
    synced = 0
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        for piece in chain([memoryview(opening)], map(_raw, pieces)):
            hashed = hasher.submit(digest.update, piece)
            file.write(piece)
            if file.tell() - synced >= _SYNC_BYTES:
                os.fsync(file.fileno())
                synced = file.tell()
            hashed.result()
        if file.tell() != size:
            raise ValueError(f"{path.name} was announced as {size} bytes, and has {file.tell()}.")
        file.flush()
        os.fsync(file.fileno())
    return SavedFile(path.name, size, digest.hexdigest())


def _encode(headers: Mapping[str, TensorHeader]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, header in headers.items():
        start, end = end, end + header.bytes
        dtype = _DTYPE_NAMES[header.dtype]
        entries[key] = {"dtype": dtype, "shape": header.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # aligns the first tensor
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _raw(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
