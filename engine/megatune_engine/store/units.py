"""How a model's tensors are grouped for copying to the GPU.

A unit is what the GPU needs at one time, such as a layer. It is made of blocks, each of which is one flat array.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from megatune_engine.models.experts import separable_experts
from megatune_engine.models.skeleton import Skeleton, TensorSpec

# In elements. Every tensor starts on such a boundary, which keeps kernels on their aligned paths.
ALIGNMENT = 256

Weights = dict[str, Tensor]  # by their names in the skeleton


@dataclass(frozen=True, eq=False)
class Block:
    """Tensors of one unit, end to end. They share a dtype, and are all trained or all frozen.

    Packed tensors have blocks of their own, whose elements are bytes. So have the stacks of a layer's experts.
    """

    tensors: dict[str, TensorSpec]
    of_experts: bool = False
    # A block that holds only some of another's experts is not in the store, and exists only to travel.
    selected_from: "Block | None" = None
    experts: tuple[int, ...] = ()

    @cached_property
    def dtype(self) -> torch.dtype:
        return next(iter(self.tensors.values())).stored_dtype

    @cached_property
    def trainable(self) -> bool:
        return next(iter(self.tensors.values())).trainable

    @cached_property
    def places(self) -> dict[str, tuple[int, torch.Size]]:
        """Where each tensor starts, and its shape there."""
        starts = itertools.accumulate(map(_room, self.tensors.values()), initial=0)
        return {
            name: (start, spec.stored_shape)
            for (name, spec), start in zip(self.tensors.items(), starts, strict=False)
        }

    @cached_property
    def size(self) -> int:
        return sum(map(_room, self.tensors.values()))

    @cached_property
    def decayed(self) -> int:
        """How many of its first elements get weight decay. Those are its matrices; biases and norms follow."""
        return sum(_room(spec) for spec in self.tensors.values() if len(spec.shape) >= 2)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @cached_property
    def unpacked_bytes(self) -> int:
        """The memory that its packed tensors take once they are decoded."""
        return sum(unpacked_room(spec) for spec in self.tensors.values() if spec.packing)

    @property
    def in_store(self) -> "Block":
        return self.selected_from or self

    def select(self, experts: tuple[int, ...]) -> "Block":
        tensors = {
            name: replace(spec, shape=torch.Size((len(experts), *spec.shape[1:])))
            for name, spec in self.tensors.items()
        }
        return Block(tensors, of_experts=True, selected_from=self, experts=experts)

    def spans(self, own: Tensor, stored: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pairs of views to copy between: a piece of `own`, and the same elements in `stored`.

        `own` is a flat array laid out as this block, and `stored` is one laid out as `in_store`.
        """
        if self.selected_from is None:
            return [(own, stored)]
        pairs: list[tuple[Tensor, Tensor]] = []
        for name in self.tensors:
            selected, stack = self.view(own, name), self.selected_from.view(stored, name)
            pieces = [stack[run] for run in runs_of(self.experts)]
            pairs += zip(selected.split([len(piece) for piece in pieces]), pieces, strict=True)
        return pairs

    def windows(self, length: int) -> list[slice]:
        return [slice(start, min(start + length, self.size)) for start in range(0, self.size, length)]

    def view(self, flat: Tensor, name: str) -> Tensor:
        start, shape = self.places[name]
        return flat[start : start + shape.numel()].view(shape)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: self.view(flat, name) for name in self.places}


@dataclass(frozen=True, eq=False)
class Unit:
    """What is copied to the GPU at one time: the embedding, the head, a layer, or a part of a layer."""

    blocks: tuple[Block, ...]
    part_of: "Unit | None" = None
    experts: tuple[int, ...] = ()  # those of a group

    @cached_property
    def bytes(self) -> int:
        return sum(block.bytes for block in self.blocks)

    @cached_property
    def unpacked_bytes(self) -> int:
        return sum(block.unpacked_bytes for block in self.blocks)

    @cached_property
    def decoded_bytes(self) -> int:
        """Its size once every packed tensor is decoded."""
        return sum(block.unpacked_bytes or block.bytes for block in self.blocks)

    @cached_property
    def parameters(self) -> int:
        return sum(spec.shape.numel() for block in self.blocks for spec in block.tensors.values())

    @property
    def trained_blocks(self) -> list[Block]:
        return [block for block in self.blocks if block.trainable]

    @cached_property
    def trained_size(self) -> int:
        return sum(block.size for block in self.trained_blocks)

    @property
    def whole(self) -> "Unit":
        return self.part_of or self

    @cached_property
    def expert_count(self) -> int:
        """How many experts it has, or 0 if it has none that can travel in groups."""
        stacks = (spec for block in self.blocks if block.of_experts for spec in block.tensors.values())
        return next((spec.shape[0] for spec in stacks), 0)

    @cached_property
    def without_experts(self) -> "Unit":
        rest = tuple(block for block in self.blocks if not block.of_experts)
        return Unit(rest, self) if self.expert_count else self

    def expert_group(self, experts: Iterable[int]) -> "Unit":
        """The part of this layer that holds these experts, whose numbers must be in ascending order."""
        chosen = tuple(experts)
        return Unit(tuple(block.select(chosen) for block in self.blocks if block.of_experts), self, chosen)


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
    def bytes(self) -> int:
        return sum(unit.bytes for unit in self.in_order)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype that most of the layers' parameters have."""
        counts: Counter[torch.dtype] = Counter()
        for block in (block for unit in self.layers for block in unit.blocks):
            for spec in block.tensors.values():
                counts[spec.dtype] += spec.shape.numel()
        return counts.most_common(1)[0][0]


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

    stack = model.get_submodule(skeleton.layers_path)
    in_experts = tuple(
        f"{in_layers}{index}.{path}."
        for index, layer in enumerate(stack)
        if (path := separable_experts(layer))
    )

    def unit(name: str) -> Unit:
        return Unit(_blocks(members[name], in_experts))

    embedding = unit("embedding")
    layers = tuple(unit(f"layer {index}") for index in range(len(stack)))
    return Units(unit("root"), embedding, layers, embedding if tied else unit("head"))


def trained_weights(weights: Mapping[str, Tensor]) -> Weights:
    return {name: weight for name, weight in weights.items() if weight.requires_grad}


def relative_to(path: str, weights: Weights) -> Weights:
    """The weights under the names that the module at `path` has for them."""
    return {name.removeprefix(f"{path}."): weight for name, weight in weights.items()}


def runs_of(experts: Sequence[int]) -> list[slice]:
    """Ascending numbers, as the fewest slices."""
    runs: list[slice] = []
    for expert in experts:
        start = runs.pop().start if runs and runs[-1].stop == expert else expert
        runs.append(slice(start, expert + 1))
    return runs


def unpacked_room(spec: TensorSpec) -> int:
    """The bytes that a packed tensor needs when it is decoded."""
    return _aligned(spec.shape.numel()) * spec.dtype.itemsize


def _blocks(tensors: dict[str, TensorSpec], in_experts: tuple[str, ...]) -> tuple[Block, ...]:
    kinds: dict[tuple[bool, torch.dtype, bool], dict[str, TensorSpec]] = defaultdict(dict)
    for name, spec in sorted(tensors.items(), key=lambda item: len(item[1].shape) < 2):
        kinds[name.startswith(in_experts), spec.stored_dtype, spec.trainable][name] = spec
    return tuple(Block(members, of_experts) for (of_experts, _, _), members in kinds.items())


def _room(spec: TensorSpec) -> int:
    return _aligned(spec.stored_shape.numel())


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
