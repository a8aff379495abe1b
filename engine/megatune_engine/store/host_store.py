"""Weights, gradients and optimizer state in host memory, as one flat array of each for every block."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from megatune_engine.models.experts import Experts
from megatune_engine.models.packing import PackedParts, quantize
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.spec import StateLayout
from megatune_engine.store import bits
from megatune_engine.store.disk_state import DiskState
from megatune_engine.store.units import Block, Units, group_into_units
from megatune_engine.system import host_memory

FrozenWeights = dict[Block, Tensor]
STATE_ARRAYS = ("residual", "mean", "variance")  # only the optimizer reads these, so they may live on disk


@dataclass(frozen=True)
class Arrays:
    """All that is kept for one block. An array that its layout does not need is absent."""

    weight: Tensor
    gradient: Tensor | None = None
    residual: Tensor | None = None  # the 16 bits that make a bf16 weight an exact fp32 one
    mean: Tensor | None = None
    variance: Tensor | None = None

    @property
    def present(self) -> dict[str, Tensor]:
        return {part.name: array for part in fields(self) if (array := getattr(self, part.name)) is not None}

    def __getitem__(self, elements: slice) -> Self:
        return type(self)(**{part: array[elements] for part, array in self.present.items()})


def block_layout(block: Block, layout: StateLayout, model_dtype: torch.dtype) -> StateLayout:
    """A tensor that the model keeps wider than the rest is sensitive, so its state is never rounded."""
    return layout if block.dtype == model_dtype else "full"


def array_dtypes(block: Block, layout: StateLayout) -> dict[str, torch.dtype]:
    if not block.trainable:
        return {"weight": block.dtype}
    moments = torch.float32 if layout == "full" else torch.bfloat16
    dtypes = {"weight": block.dtype, "gradient": block.dtype, "mean": moments, "variance": moments}
    if block.dtype == torch.bfloat16 and layout != "compact":
        dtypes["residual"] = torch.int16
    return dtypes


class HostStore:
    """Read or write it only while no `Engine` is working on it: see `Engine.lend_weights`."""

    state_parts = ("weight", "mean", "variance")

    def __init__(
        self, skeleton: Skeleton, layout: StateLayout = "full", state_folder: Path | None = None
    ) -> None:
        """With a `state_folder`, only weights and gradients stay in RAM."""
        self.disk = DiskState(state_folder) if state_folder else None
        self.units: Units = group_into_units(skeleton)
        blocks = [block for unit in self.units.in_order for block in unit.blocks]
        self.layouts = {block: block_layout(block, layout, self.units.dtype) for block in blocks}
        self.arrays = {block: self._allocate(block) for block in blocks}
        self._blocks = {name: block for block in blocks for name in block.places}

    def block_of(self, name: str) -> Block:
        return self._blocks[name]

    def read(self, name: str, part: str = "weight", *, experts: Experts = ...) -> Tensor:
        """The exact value, which may be a view of the store."""
        block = self.block_of(name)
        arrays, spec = self.arrays[block], block.tensors[name]
        value = block.view(arrays.present[part], name)[experts]
        if spec.packing:
            return spec.packing.unpack(spec.packing.parts(value, spec.shape), spec.shape, spec.dtype)
        if part == "weight" and arrays.residual is not None:
            return bits.join(value, block.view(arrays.residual, name)[experts])
        return value.float() if block.trainable else value

    def write(self, name: str, value: Tensor, part: str = "weight", *, experts: Experts = ...) -> None:
        """A packed tensor is quantized. To keep its codes as they are, write to its `packed_parts`."""
        block, value = self.block_of(name), value.detach()
        arrays, spec = self.arrays[block], block.tensors[name]
        target = block.view(arrays.present[part], name)[experts]
        shape = (*target.shape[:-1], *spec.shape[-2:]) if spec.packing else tuple(target.shape)
        if value.shape != shape:
            raise ValueError(f"{name} has the shape {shape}, not {tuple(value.shape)}")
        if spec.packing:
            quantize(value, spec.packing, spec.packing.parts(target, spec.shape))
        elif part == "weight" and arrays.residual is not None:
            _write_halves(value, target, block.view(arrays.residual, name)[experts])
        else:
            target.copy_(value)

    def read_elements(self, name: str, elements: slice, part: str = "weight") -> Tensor:
        """A flat run of a tensor that is not packed: a view of the store, or a weight's two halves joined."""
        block = self.block_of(name)
        arrays = self.arrays[block]
        values = block.view(arrays.present[part], name).view(-1)[elements]
        if part == "weight" and arrays.residual is not None:
            return bits.join(values, block.view(arrays.residual, name).view(-1)[elements])
        return values

    def write_elements(self, name: str, start: int, values: Tensor, part: str = "weight") -> None:
        """Writes a flat run of `values` into a tensor that is not packed, from its element `start` on."""
        block, elements = self.block_of(name), slice(start, start + len(values))
        arrays = self.arrays[block]
        target = block.view(arrays.present[part], name).view(-1)[elements]
        if part == "weight" and arrays.residual is not None:
            _write_halves(values, target, block.view(arrays.residual, name).view(-1)[elements])
        else:
            target.copy_(values)

    def packed_parts(self, name: str) -> PackedParts:
        block = self.block_of(name)
        spec = block.tensors[name]
        assert spec.packing
        return spec.packing.parts(block.view(self.arrays[block].weight, name), spec.shape)

    def frozen_copy(self) -> FrozenWeights:
        """A copy of the weights that training will change, as they stream."""
        return {
            block: host_memory.allocate(block.size, block.dtype).copy_(arrays.weight)
            for block, arrays in self.arrays.items()
            if block.trainable
        }

    def _allocate(self, block: Block) -> Arrays:
        dtypes = array_dtypes(block, self.layouts[block])
        arrays = {}
        for part, dtype in dtypes.items():
            if self.disk and part in STATE_ARRAYS:
                arrays[part] = self.disk.allocate(block, part, dtype)
            else:
                arrays[part] = host_memory.allocate(block.size, dtype)
        return Arrays(**arrays)


def _write_halves(value: Tensor, upper: Tensor, residual: Tensor) -> None:
    if value.dtype == torch.bfloat16:
        upper.copy_(value)
        residual.zero_()
    else:
        bits.split(value.to("cpu", torch.float32), upper, residual)
