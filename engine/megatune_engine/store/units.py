"""How a model's tensors are grouped for the trip: units that travel together, made of contiguous blocks."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatune_engine.models.skeleton import Skeleton, TensorSpec

# In elements. Every tensor starts on such a boundary, which keeps kernels on their aligned paths.
ALIGNMENT = 256

Weights = dict[str, Tensor]  # by their names in the skeleton


@dataclass(frozen=True, eq=False)
class Block:
    """The tensors of one unit that share a dtype and are all trained or all frozen, end to end."""

    dtype: torch.dtype
    trainable: bool
    places: dict[str, tuple[int, torch.Size]]
    size: int
    decayed: int  # matrices come first and end here: weight decay spares biases and norms

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def windows(self, length: int) -> list[slice]:
        return [slice(start, min(start + length, self.size)) for start in range(0, self.size, length)]

    def view(self, flat: Tensor, name: str) -> Tensor:
        start, shape = self.places[name]
        return flat[start : start + shape.numel()].view(shape)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: self.view(flat, name) for name in self.places}


@dataclass(frozen=True, eq=False)
class Unit:
    blocks: tuple[Block, ...]

    @property
    def bytes(self) -> int:
        return sum(block.bytes for block in self.blocks)

    @property
    def trained_blocks(self) -> list[Block]:
        return [block for block in self.blocks if block.trainable]

    @property
    def trained_size(self) -> int:
        return sum(block.size for block in self.trained_blocks)


@dataclass(frozen=True)
class Units:
    root: Unit  # what is left outside the others, such as the final norm; it stays for a whole step
    embedding: Unit
    layers: tuple[Unit, ...]
    head: Unit  # the embedding itself where the two are tied

    @property
    def in_order(self) -> list[Unit]:
        """Each unit once, in the order that a forward pass needs them."""
        return list(dict.fromkeys([self.root, self.embedding, *self.layers, self.head]))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the bulk of the model."""
        blocks = (block for unit in self.layers for block in unit.blocks)
        return max(blocks, key=lambda block: block.size).dtype


def group_into_units(skeleton: Skeleton) -> Units:
    model = skeleton.model
    in_head = f"{skeleton.head_path}."
    in_layers = f"{skeleton.layers_path}."
    in_tables = tuple(
        f"{path}." for path, module in model.named_modules() if isinstance(module, nn.Embedding)
    )
    tied = any(name.startswith(in_head) for pair in skeleton.aliases.items() for name in pair)

    members: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
    for name, spec in skeleton.tensors.items():
        if name.startswith(in_layers):
            owner = "layer " + name.removeprefix(in_layers).partition(".")[0]
        elif name.startswith(in_head):
            owner = "embedding" if tied else "head"
        else:
            owner = "embedding" if name.startswith(in_tables) else "root"
        members[owner][name] = spec

    def unit(name: str) -> Unit:
        return Unit(_blocks(members[name]))

    embedding = unit("embedding")
    layers = tuple(unit(f"layer {index}") for index in range(len(model.get_submodule(skeleton.layers_path))))
    return Units(unit("root"), embedding, layers, embedding if tied else unit("head"))


def _blocks(tensors: dict[str, TensorSpec]) -> tuple[Block, ...]:
    kinds: dict[tuple[torch.dtype, bool], list[str]] = defaultdict(list)
    for name in sorted(tensors, key=lambda name: len(tensors[name].shape) < 2):
        kinds[tensors[name].dtype, tensors[name].trainable].append(name)

    blocks = []
    for (dtype, trainable), names in kinds.items():
        places, size, decayed = {}, 0, 0
        for name in names:
            shape = tensors[name].shape
            places[name] = (size, shape)
            size += -(-shape.numel() // ALIGNMENT) * ALIGNMENT
            if len(shape) >= 2:
                decayed = size
        blocks.append(Block(dtype, trainable, places, size, decayed))
    return tuple(blocks)
