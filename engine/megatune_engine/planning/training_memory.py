"""What a step needs of each kind of memory, worked out from the model's shapes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from megatune_engine.layers.projections import costly_projections
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.optimizer.staging import staging_bytes
from megatune_engine.spec import StateLayout
from megatune_engine.store.host_store import STATE_ARRAYS, array_dtypes, block_layout
from megatune_engine.store.units import Unit, group_into_units
from megatune_engine.streaming.plan import StepPlan

# Values alive at the peak of a layer's backward pass, for each value that its matrix products touch.
_LAYER_VALUES = {True: 2.8, False: 6.0}  # compiled, and not
_TILED_HIDDEN_STATES = 14  # what a tiled layer, or the head, holds of a whole row
_LOGIT_BYTES = {True: 4, False: 18}
# The final norm runs uncompiled, in fp32, forward and backward.
_HEAD_BYTES_A_CHANNEL = 28


@dataclass(frozen=True)
class LayerSize:
    parameters: int
    active_parameters: int  # those that one token meets
    values: int  # that one token's matrix products read and write, halved


class Workspace(NamedTuple):
    """The bytes that the backward pass works in, at each of its stages."""

    head: int
    layer: int
    embedding: int


class TrainingMemory:
    def __init__(self, skeleton: Skeleton) -> None:
        config = skeleton.model.config.get_text_config()
        self.units = group_into_units(skeleton)
        self._bytes = {unit: unit.bytes for unit in self.units.in_order}
        self.gradient_bytes = {
            unit: sum(block.bytes for block in unit.trained_blocks) for unit in self._bytes
        }
        self._largest_layer = max(unit.trained_size for unit in self.units.layers)
        self.parameters = skeleton.parameters
        self.trainable = sum(tensor.shape.numel() for tensor in skeleton.tensors.values() if tensor.trainable)
        top_k = getattr(config, "num_experts_per_tok", None) or 1
        self.layer = max((_measure(unit, top_k) for unit in self.units.layers), key=lambda size: size.values)
        self.logits = 1 if skeleton.scalar_head else config.vocab_size
        self._width = config.hidden_size
        self.hidden_bytes = self._width * self.units.dtype.itemsize  # of one token
        self.can_tile = not skeleton.router_loss_weight  # the routers' loss needs whole rows
        layers = skeleton.model.get_submodule(skeleton.layers_path)
        costly = (costly_projections(layer, self._width).values() for layer in layers)
        widest = max(sum(module.out_features for module in modules) for modules in costly)
        self.projection_bytes = widest * self.units.dtype.itemsize  # of one token in one layer

    def unit_bytes(self, unit: Unit, layout: StateLayout) -> dict[str, int]:
        sizes = {"weights": 0, "gradients": 0, "optimizer state": 0}
        for block in unit.blocks:
            for part, dtype in array_dtypes(block, block_layout(block, layout, self.units.dtype)).items():
                kind = "optimizer state" if part in STATE_ARRAYS else f"{part}s"
                sizes[kind] += block.size * dtype.itemsize
        return sizes

    def store_bytes(self, layout: StateLayout) -> dict[str, int]:
        units = [self.unit_bytes(unit, layout) for unit in self.units.in_order]
        return {part: sum(unit[part] for unit in units) for part in units[0]}

    def activation_bytes(self, tokens: int) -> int:
        """Each layer's input, and the last one's output."""
        return tokens * self.hidden_bytes * (len(self.units.layers) + 1)

    def transient_bytes(self, plan: StepPlan, longest_row: int) -> dict[str, int]:
        """What the device needs besides kept activations and cached units."""
        travelling = max((self._bytes[unit] for unit in self._streamed(plan)), default=0)
        return {
            "buffers": 2 * travelling + self.units.root.bytes + staging_bytes(plan.update_window or 0),
            "workspace": max(self.workspace(plan, longest_row)),
        }

    def workspace(self, plan: StepPlan, longest_row: int) -> Workspace:
        units, tokens = self.units, max(plan.micro_batch_tokens, longest_row)
        summing = (
            4 + units.dtype.itemsize
        )  # a unit's fp32 sum, and one micro-batch's gradient on its way into it
        tied_sum = 4 * units.head.trained_size if units.head is units.embedding else 0
        around_layers = min(tokens, plan.tile_tokens or tokens) * self._width * _HEAD_BYTES_A_CHANNEL
        logits = min(plan.head_chunk_tokens, tokens) * self.logits * _LOGIT_BYTES[plan.compiled]
        leaving = max((self.gradient_bytes[unit] for unit in self._streamed(plan)), default=0)
        return Workspace(
            head=units.head.trained_size * summing + logits + around_layers,
            layer=self._largest_layer * summing + tied_sum + self._layer_work(plan, tokens) + leaving,
            embedding=units.embedding.trained_size * summing + around_layers + leaving,
        )

    def self_check_bytes(self) -> int:
        """The model's own pass holds the units around the layers in fp32; the streamed pass, one unit of any kind."""
        units = self.units
        widening = torch.float32.itemsize // units.dtype.itemsize
        largest = max(unit.bytes for unit in units.layers)
        held = sum(unit.bytes for unit in {units.root, units.embedding, units.head}) + largest
        return max(held * widening + 2 * largest, max(unit.bytes for unit in units.in_order) * (widening + 2))

    def _streamed(self, plan: StepPlan) -> set[Unit]:
        return self._bytes.keys() - plan.cached(self.units)

    def _layer_work(self, plan: StepPlan, tokens: int) -> int:
        a_token = self.layer.values * self.units.dtype.itemsize
        if plan.tile_tokens is None or tokens <= plan.tile_tokens:
            return int(tokens * a_token * _LAYER_VALUES[plan.compiled])
        in_a_tile = int(plan.tile_tokens * a_token * _LAYER_VALUES[False])
        return in_a_tile + tokens * self.hidden_bytes * _TILED_HIDDEN_STATES


def _measure(layer: Unit, top_k: int) -> LayerSize:
    parameters = active = values = 0
    for block in layer.blocks:
        for name, (_, shape) in block.places.items():
            parameters += shape.numel()
            if len(shape) >= 2 and "lora_" not in name:  # what an adapter adds is short-lived
                uses = top_k if len(shape) == 3 else 1  # a stack of experts
                active += uses * shape[-2] * shape[-1]
                values += uses * (shape[-2] + shape[-1]) // 2
    return LayerSize(parameters, max(1, active), values)
