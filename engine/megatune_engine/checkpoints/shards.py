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
    def fp32_bytes(self) -> int:
        return 4 * sum(header.shape.numel() for header in self.headers.values())


@dataclass(frozen=True)
class Shard:
    name: str
    groups: Sequence[TensorGroup]

    @property
    def bytes(self) -> int:
        return sum(group.bytes for group in self.groups)

    @property
    def headers(self) -> dict[str, TensorHeader]:
        return {key: header for group in self.groups for key, header in group.headers.items()}

    def writing(self, folder: Path, counter: ProgressCounter) -> IoTask[SavedFile]:
        write = partial(write_tensors, folder / self.name, self.headers, self._tensors(counter))
        return IoTask(write, peak_bytes=max(group.fp32_bytes for group in self.groups))

    def _tensors(self, counter: ProgressCounter) -> Iterator[Tensor]:
        for group in self.groups:
            for (key, header), tensor in zip(group.headers.items(), group.make(), strict=True):
                if group.is_trained:
                    _require_finite(key, tensor, header.dtype)
                yield tensor
            counter.advance(group.bytes)


def _require_finite(key: str, tensor: Tensor, dtype: torch.dtype) -> None:
    """Checks in the file's dtype, since a finite fp32 value can overflow fp16. A NaN shows in the min and max."""
    if tensor.numel() and not torch.stack(tensor.aminmax()).to(dtype).isfinite().all():
        raise TrainingError(
            f"Training diverged: {key} is not finite in {str(dtype).removeprefix('torch.')}, so no checkpoint was "
            "saved. Lower learning_rate or weight_decay.",
            param="learning_rate",
        )


def split_into_shards(stem: str, groups: Iterable[TensorGroup]) -> list[Shard]:
    """Names the files as the hub does. Wide dtypes go first, which keeps every tensor aligned."""

    def item_size(group: TensorGroup) -> int:
        return min(header.dtype.itemsize for header in group.headers.values())

    shards: list[list[TensorGroup]] = []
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
