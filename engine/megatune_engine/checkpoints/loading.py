"""Fills a host store from a model's files, a few tensors at a time."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatune_engine.errors import ModelError
from megatune_engine.models.adapter import Adapter
from megatune_engine.models.architecture import is_within
from megatune_engine.models.base_precision import can_pack, with_packing
from megatune_engine.models.checksums import verify_weights
from megatune_engine.models.conversion import Conversion
from megatune_engine.models.experts import FACTOR_SUFFIXES, Experts, find_experts, projection_names
from megatune_engine.models.hub import ModelFiles
from megatune_engine.models.inventory import InventoryEntry, stored_packings, take_inventory
from megatune_engine.models.lora import factor_names, factors_of, is_factor, is_transposed, merge_factors
from megatune_engine.models.packing import Packing
from megatune_engine.models.quantization import PackedTensor, quantization_of
from megatune_engine.models.skeleton import Skeleton, build_skeleton
from megatune_engine.models.token_rows import rows_name, table_names
from megatune_engine.reports import Message, Reporter
from megatune_engine.store.host_store import HostStore
from megatune_engine.system.disk_io import IoTask, ProgressCounter, run_tasks

_COPIES = 3  # of a tensor at worst: as it is read, and converted or in fp32


def frozen_skeleton(files: ModelFiles, dtype: torch.dtype, *, scalar_head: bool = False) -> Skeleton:
    """For inference. An adapter stays beside the weights, since merging it into bf16 would round most of it away.

    The weights are packed as they were when the adapter was trained.
    """
    source = files.source
    skeleton = build_skeleton(
        files.config,
        dtype,
        lora=Adapter.open(source.adapter).lora if source.adapter else None,
        adapter=source.adapter,
        scalar_head=scalar_head,
        frozen=True,
        trust_remote_code=source.trust_remote_code,
    )
    return with_packing(skeleton)


def load_frozen(
    files: ModelFiles, dtype: torch.dtype, report: Reporter, *, scalar_head: bool = False
) -> tuple[Skeleton, HostStore]:
    skeleton = packed_as_stored(files, frozen_skeleton(files, dtype, scalar_head=scalar_head), report)
    store = HostStore(skeleton)
    load_weights(files, skeleton, store, seed=0, report=report)
    return skeleton, store


def packed_as_stored(files: ModelFiles, skeleton: Skeleton, report: Reporter) -> Skeleton:
    """`skeleton`, packed to suit what a quantized model's files really hold. It downloads them if need be."""
    if not quantization_of(files.config) or not any(spec.packing for spec in skeleton.tensors.values()):
        return skeleton
    inventory = take_inventory(files, skeleton, report)
    kept = stored_packings(inventory)
    packed = with_packing(skeleton, kept)
    unpacked = [
        name
        for item in inventory.items
        if any(isinstance(source, PackedTensor) for source in item.conversion.sources.values())
        for name in item.names.values()
        if can_pack(packed, name) and name not in kept
    ]
    if unpacked:
        text = f"{len(unpacked)} tensors are rearranged as they load, and so cannot stay packed"
        again = f" They are quantized again, to {packed.quantized_to}." if packed.quantized_to else ""
        report(Message(f"{text}, such as {unpacked[0]}.{again}", "warn"))
    return packed


def load_weights(
    files: ModelFiles, skeleton: Skeleton, store: HostStore, *, seed: int, report: Reporter
) -> None:
    """Fills `store` from the model's files and from any adapter. `seed` initializes a new adapter or scalar head."""
    inventory = take_inventory(files, skeleton, report)
    if inventory.unused:
        count, first = len(inventory.unused), next(iter(inventory.unused))
        report(Message(f"Text does not go through {count} of the model's tensors, such as {first}."))
    if skeleton.adapter:
        skeleton.adapter.check(skeleton.model, _adaptable_names(skeleton), drops_head=skeleton.scalar_head)
    verify_weights(files.folder, report)

    counter = ProgressCounter(report, "loading", sum(item.conversion.bytes for item in inventory.items))
    loader = _Loader(skeleton, store, counter)
    run_tasks([task for item in inventory.items for task in loader.tasks(item)])
    for item in inventory.tied:
        _check_tied(files, skeleton, item, store)

    # What the model's own files do not hold: LoRA's factors, and a new scalar head.
    generator = torch.Generator().manual_seed(seed)
    for name in [*filter(is_factor, skeleton.tensors), *inventory.new_head]:
        if skeleton.adapter and (is_factor(name) or skeleton.adapter.has_scalar_head):
            store.write(name, _read_adapter(skeleton, name))
        elif skeleton.tensors[name].trainable or is_factor(name):
            store.write(name, _initial_value(name, skeleton.tensors[name].shape, generator))
        else:
            raise ModelError(f"{files.name} is not a reward model: it has no {name}.", param="model")


@dataclass(frozen=True)
class _Loader:
    """Copies the tensors that the model's files hold into the store."""

    skeleton: Skeleton
    store: HostStore
    counter: ProgressCounter

    def tasks(self, item: InventoryEntry) -> list[IoTask[None]]:
        """Experts that the files hold apart load one at a time, unless an adapter is being merged."""
        skeleton, pieces = self.skeleton, item.conversion.by_expert()
        merges_adapter = skeleton.adapter and not skeleton.lora
        is_packed = any(skeleton.tensors[name].packing for name in item.names.values())
        if not is_packed and (len(pieces) == 1 or merges_adapter):
            return [IoTask(partial(self._load_whole, item), _COPIES * item.conversion.bytes)]
        as_stored = item.conversion.packing()
        copies = _COPIES if as_stored or item.conversion.converter else 1  # quantizing copies only a little
        return [
            IoTask(partial(self._load_piece, item, experts, conversion, as_stored), copies * conversion.bytes)
            for experts, conversion in pieces
        ]

    def _load_whole(self, item: InventoryEntry) -> None:
        skeleton, adapter = self.skeleton, self.skeleton.adapter
        for made, tensor in item.conversion.read().items():
            name = item.names[made]
            self.store.write(name, _with_adapter(skeleton, name, tensor))
            if (
                rows_name(name) in skeleton.tensors
            ):  # trained rows start as the adapter's, or else the table's
                table = adapter.replace_rows(skeleton.model, name, tensor) if adapter else tensor
                self.store.write(rows_name(name), table[list(skeleton.token_ids)])
        self.counter.advance(item.conversion.bytes)

    def _load_piece(
        self, item: InventoryEntry, experts: Experts, conversion: Conversion, as_stored: Packing | None
    ) -> None:
        """If the store wants the packing that the files have, the codes and scales are copied as they are."""
        name = item.names[conversion.first_name]
        if as_stored and as_stored == self.skeleton.tensors[name].packing:
            parts = conversion.read_parts(as_stored)
            for target, part in zip(self.store.packed_parts(name), parts, strict=True):
                target[experts] = part
        else:
            for made, tensor in conversion.read().items():
                self.store.write(item.names[made], tensor, experts=experts)
        self.counter.advance(conversion.bytes)


def _adaptable_names(skeleton: Skeleton) -> set[str]:
    """The names of all the tensors that an adapter of this model may hold."""
    layers, layers_path = skeleton.model.get_submodule(skeleton.layers_path), skeleton.layers_path
    weights = [name for name in skeleton.tensors if is_within(name, layers_path) and name.endswith(".weight")]
    for path, experts in find_experts(layers).items():
        weights += [f"{layers_path}.{path}.{name}" for name in projection_names(experts)]
    head = [name for name in skeleton.tensors if skeleton.scalar_head and is_within(name, skeleton.head_path)]
    rows = [rows_name(name) for name in table_names(skeleton.model) if name in skeleton.tensors]
    return {name for weight in weights for name in factors_of(weight)} | {*head, *rows}


def _with_adapter(skeleton: Skeleton, name: str, tensor: Tensor) -> Tensor:
    """A tensor of the base model, after the adapter has replaced it or been merged into it."""
    adapter, model = skeleton.adapter, skeleton.model
    if adapter and adapter.has_scalar_head and is_within(name, skeleton.head_path):
        return _read_adapter(skeleton, name)
    if not adapter or skeleton.lora:
        return tensor
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    is_adapted_stack = adapter.lora.experts and "" in find_experts(module) and own in projection_names(module)
    if not is_adapted_stack and name.removesuffix(".weight") not in adapter.paths:
        return adapter.replace_rows(model, name, tensor)
    *stack, outputs, inputs = (tensor.mT if is_transposed(module) else tensor).shape
    a_name, b_name = factors_of(name)
    a = adapter.read(model, a_name, (*stack, adapter.lora.rank, inputs))
    b = adapter.read(model, b_name, (*stack, outputs, adapter.lora.rank))
    return merge_factors(tensor, a, b, adapter.lora, transposed=is_transposed(module))


def _read_adapter(skeleton: Skeleton, name: str) -> Tensor:
    assert skeleton.adapter
    return skeleton.adapter.read(skeleton.model, name, skeleton.tensors[name].shape)


def _check_tied(files: ModelFiles, skeleton: Skeleton, item: InventoryEntry, store: HostStore) -> None:
    """Where the files hold a tied tensor twice, the two copies must agree."""
    for made, tensor in item.conversion.read().items():
        name = item.names[made]
        # The store may have rounded its copy.
        if not torch.equal(_with_adapter(skeleton, name, tensor).bfloat16(), store.read(name).bfloat16()):
            raise ModelError(
                f"The config of {files.name} ties {name} to another tensor, but its files "
                "give the two different values. Set tie_word_embeddings to false in its config.json.",
                param="model",
            )


def _initial_value(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """As peft and PyTorch initialize a linear module. B starts at zero, so that a new adapter changes nothing."""
    if name.endswith((factor_names("")[1], FACTOR_SUFFIXES[1], ".bias")):
        return torch.zeros(shape)
    bound = 1 / math.sqrt(shape[-1])
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
