"""Splits tensors into files that several threads can write at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megatune_engine.errors import TrainingError
from megatune_engine.models.tensor_files import TensorHeader, write_tensors
from megatune_engine.reports import SavedFile
from megatune_engine.system.disk_io import IoTask, ProgressCounter

SHARD_BYTES = 2**30  # small enough that even a small model keeps several threads busy
PIECE_BYTES = 16 * 2**20  # that a thread reads, or casts and writes, at a time


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that one call of `make` computes, when it is their turn to be written, in the order of `headers`."""

    headers: Mapping[str, TensorHeader]
    make: Callable[[], Iterable[Tensor]]
    is_trained: bool = False  # if so, it must be finite. A tensor that is only copied may hold anything

    @classmethod
    def of_one(
        cls, key: str, header: TensorHeader, make: Callable[[], Tensor], *, is_trained: bool = False
    ) -> "TensorGroup":
        return cls({key: header}, lambda: [make()], is_trained)

    @property
    def bytes(self) -> int:
        return sum(header.bytes for header in self.headers.values())

    @property
    def peak_bytes(self) -> int:
        return 4 * sum(header.shape.numel() for header in self.headers.values())  # as if made in fp32

    def pieces(self) -> Iterator[tuple[str, Tensor]]:
        for (key, header), tensor in zip(self.headers.items(), self.make(), strict=True):
            if tensor.shape != header.shape:
                raise ValueError(f"{key} was announced as {list(header.shape)}, and is {list(tensor.shape)}.")
            for piece in tensor.detach().reshape(-1).split(PIECE_BYTES // header.dtype.itemsize):
                yield key, piece


@dataclass(frozen=True)
class PiecewiseTensor:
    """A tensor that is never whole in memory, so that any number can be written at once."""

    key: str
    header: TensorHeader
    read: Callable[[slice], Tensor]  # a flat run of its elements
    is_trained: bool

    @property
    def headers(self) -> Mapping[str, TensorHeader]:
        return {self.key: self.header}

    @property
    def bytes(self) -> int:
        return self.header.bytes

    @property
    def peak_bytes(self) -> int:
        return PIECE_BYTES

    def pieces(self) -> Iterator[tuple[str, Tensor]]:
        length = PIECE_BYTES // self.header.dtype.itemsize
        for start in range(0, self.header.shape.numel(), length):
            yield self.key, self.read(slice(start, start + length))


Group = TensorGroup | PiecewiseTensor


@dataclass(frozen=True)
class Shard:
    name: str
    groups: Sequence[Group]

    @property
    def bytes(self) -> int:
        return sum(group.bytes for group in self.groups)

    @property
    def headers(self) -> dict[str, TensorHeader]:
        return {key: header for group in self.groups for key, header in group.headers.items()}

    @property
    def peak_bytes(self) -> int:
        return max(group.peak_bytes for group in self.groups)

    def writing(self, folder: Path, counter: ProgressCounter) -> IoTask[SavedFile]:
        write = partial(write_tensors, folder / self.name, self.headers, self._pieces(counter))
        return IoTask(write, self.peak_bytes)

    def _pieces(self, counter: ProgressCounter) -> Iterator[Tensor]:
        for group in self.groups:
            for key, piece in group.pieces():
                dtype = group.headers[key].dtype
                if group.is_trained:
                    _require_finite(key, piece, dtype)
                yield piece.to(dtype)
            counter.advance(group.bytes)


def _require_finite(key: str, tensor: Tensor, dtype: torch.dtype) -> None:
    """Checks in the file's dtype, since a finite fp32 value can overflow fp16. A NaN shows in the min and max."""
    if tensor.numel() and not torch.stack(tensor.aminmax()).to(dtype).isfinite().all():
        raise TrainingError(
            f"Training diverged: {key} is not finite in {str(dtype).removeprefix('torch.')}, so no checkpoint was "
            "saved. Lower learning_rate or weight_decay.",
            param="learning_rate",
        )


def split_into_shards(stem: str, groups: Iterable[Group]) -> list[Shard]:
    """Names the files as the hub does. Wide dtypes go first, which keeps every tensor aligned."""

    def item_size(group: Group) -> int:
        return min(header.dtype.itemsize for header in group.headers.values())

    shards: list[list[Group]] = []
    size = 0
    for group in sorted(groups, key=item_size, reverse=True):
        size += group.bytes
        if not shards or size > SHARD_BYTES:
            shards.append([])
            size = group.bytes
        shards[-1].append(group)
    if len(shards) == 1:
        return [Shard(f"{stem}.safetensors", shards[0])]
    return [
        Shard(f"{stem}-{n:05}-of-{len(shards):05}.safetensors", shard) for n, shard in enumerate(shards, 1)
    ]
