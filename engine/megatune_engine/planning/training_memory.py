"""What a step needs of each kind of memory, worked out from the model's shapes."""

import functools
from typing import NamedTuple

from megatune_engine.layers.projections import costly_projections
from megatune_engine.models.quantization import quantization_of
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.optimizer.staging import staging_bytes
from megatune_engine.planning.layer_size import measure_attention, measure_layer, top_k_of
from megatune_engine.planning.workload import Workload
from megatune_engine.spec import StateLayout
from megatune_engine.store.host_store import STATE_ARRAYS, array_dtypes, block_layout
from megatune_engine.store.units import Unit, group_into_units
from megatune_engine.streaming.checks.checked_layer import DISTINCT_EXPERTS
from megatune_engine.streaming.experts_on_demand import on_demand_group
from megatune_engine.streaming.plan import StepPlan

# Values alive at the peak of a layer's backward pass, for each value that its matrix products touch.
_LAYER_VALUES = {True: 2.8, False: 6.0}  # compiled, and not
_WITH_ADAPTED_EXPERTS = 1.35  # their factors' products are as wide as their own
_TILED_HIDDEN_STATES = 14  # what a tiled layer, or the head, holds of a whole row
_COPIES_AROUND = 3  # of a token, around its expert: gathered, its gradient, and the result
_LOGIT_BYTES = {True: 4, False: 18}
# The final norm runs uncompiled, in fp32, forward and backward.
_HEAD_BYTES_A_CHANNEL = 28


class Workspace(NamedTuple):
    """The bytes that the backward pass works in, at each of its stages."""

    head: int
    layer: int
    embedding: int


class TrainingMemory:
    def __init__(self, skeleton: Skeleton) -> None:
        self.config = config = skeleton.model.config.get_text_config()
        self.units = group_into_units(skeleton)
        self.gradient_bytes = {unit: _gradient_bytes(unit) for unit in self.units.in_order}
        self.parameters, self.has_adapter = skeleton.parameters, skeleton.lora is not None
        self.trainable = sum(tensor.shape.numel() for tensor in skeleton.tensors.values() if tensor.trainable)
        is_quantized = bool(quantization_of(skeleton.model.config))
        self.file_bytes = self.units.bytes if is_quantized else skeleton.stored_bytes
        self._adapted_experts = _WITH_ADAPTED_EXPERTS if skeleton.lora and skeleton.lora.experts else 1.0
        self.top_k = top_k_of(config)
        sizes = (measure_layer(unit, self.top_k) for unit in self.units.layers)
        self.layer = max(sizes, key=lambda size: size.values)
        self._values_without_experts = max(
            measure_layer(unit.without_experts, self.top_k).values for unit in self.units.layers
        )
        # The layer with the most bytes of experts, if any has some that can travel in groups.
        self.sparsest = max(self.units.layers, key=lambda unit: unit.bytes - unit.without_experts.bytes)
        self._group = functools.cache(lambda size: self.sparsest.expert_group(range(size)))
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
        """Each layer's input, and the last one's output. A frozen model holds only those of one layer."""
        return tokens * self.hidden_bytes * ((len(self.units.layers) if self.trainable else 1) + 1)

    @functools.cached_property
    def attention_bytes(self) -> list[int]:
        """Of one token in each layer, if attention's output and its fp32 denominators are kept."""
        sizes = (measure_attention(self.config, layer) for layer in range(len(self.units.layers)))
        itemsize = self.units.dtype.itemsize
        return [size.width * itemsize + 4 * size.heads if size and not size.window else 0 for size in sizes]

    def transient_bytes(self, plan: StepPlan, workload: Workload) -> dict[str, int]:
        """What the device needs besides kept activations and cached units."""
        travelling = max((plan.first_to_travel(unit).bytes for unit in self._streamed(plan)), default=0)
        decoded = max(plan.first_to_travel(unit).unpacked_bytes for unit in self.units.layers)
        group = self._group(plan.expert_group or 0)
        arriving = 2 * (travelling + group.bytes) + decoded + group.unpacked_bytes
        return {
            "buffers": arriving + self.units.root.bytes + staging_bytes(plan.update_window or 0),
            "workspace": max(self.workspace(plan, workload)),
            **workload.step_extras,
        }

    def workspace(self, plan: StepPlan, workload: Workload) -> Workspace:
        units, tokens = self.units, max(plan.micro_batch_tokens, workload.longest_row)
        # A unit's fp32 sum, and one micro-batch's gradient on its way into it.
        summing = 4 + units.dtype.itemsize
        tied_sum = 4 * units.head.trained_size if units.head is units.embedding else 0
        around_layers = min(tokens, plan.tile_tokens or tokens) * self._width * _HEAD_BYTES_A_CHANNEL
        logits = min(plan.head_chunk_tokens, tokens) * self.logits * _LOGIT_BYTES[plan.compiled]
        group = self._group(plan.expert_group or 0)
        parts = [group, *map(plan.first_to_travel, self._streamed(plan))]
        leaving = max(_gradient_bytes(part) for part in parts)
        trained = group.trained_size + max(plan.first_to_travel(unit).trained_size for unit in units.layers)
        in_a_layer = self._layer_work(plan, tokens) + self._for_groups(plan, workload.tokens_per_step, tokens)
        return Workspace(
            head=units.head.trained_size * summing + logits + around_layers,
            layer=trained * summing + tied_sum + in_a_layer + leaving,
            embedding=units.embedding.trained_size * summing + around_layers + leaving,
        )

    def check_bytes(self, plan: StepPlan) -> int:
        """The most that the checks at the start of a job hold at once, before there are activations or a cache."""
        units, layer = self.units, max(self.units.layers, key=lambda unit: unit.without_experts.parameters)
        rest, count = layer.without_experts, plan.expert_group or self.sparsest.expert_count
        group, few = self._group(count), self._group(min(count, DISTINCT_EXPERTS))
        on_demand = on_demand_group(self.sparsest) if count else group

        def in_fp32(*parts: Unit) -> int:
            return sum(4 * part.parameters + (part.bytes if part.unpacked_bytes else 0) for part in parts)

        streaming = max(
            in_fp32(units.embedding), in_fp32(units.head), in_fp32(rest, group), in_fp32(rest, on_demand)
        )
        true_gradients = 4 * (rest.trained_size + few.trained_size)
        plainly = 4 * (rest.parameters + few.parameters) + 2 * true_gradients
        as_the_job = true_gradients + _gradient_bytes(rest) + _gradient_bytes(group)
        as_the_job += self._layer_work(plan, plan.micro_batch_tokens)
        return max(streaming, rest.decoded_bytes + group.decoded_bytes + max(plainly, as_the_job))

    def routed_bytes(self, tokens: int) -> int:
        """The experts' input, their output and its gradient, and an fp32 sum."""
        return tokens * (3 * self.hidden_bytes + 4 * self._width)

    def _streamed(self, plan: StepPlan) -> set[Unit]:
        return self.gradient_bytes.keys() - plan.cached(self.units)

    def _for_groups(self, plan: StepPlan, step_tokens: int, batch_tokens: int) -> int:
        if not plan.expert_group:
            return 0
        # A cached layer's gradient fills up group by group.
        needed = self.gradient_bytes[self.sparsest] if plan.cached_units else 0
        if plan.routed_tokens is None or plan.routed_tokens >= step_tokens:
            return needed + self.routed_bytes(step_tokens)
        return needed + self.routed_bytes(plan.routed_tokens + batch_tokens) + 4 * self.sparsest.trained_size

    def _layer_work(self, plan: StepPlan, tokens: int) -> int:
        itemsize = self.units.dtype.itemsize
        values = self.layer.values * self._adapted_experts
        in_a_group = 0.0
        if plan.expert_group:
            values = self._values_without_experts
            a_copy = (
                measure_layer(self._group(1), 1).values * _LAYER_VALUES[plan.compiled]
                + _COPIES_AROUND * self._width
            )
            in_a_group = plan.copies_at_once(self.top_k) * a_copy * itemsize
        if plan.tile_tokens is None or tokens <= plan.tile_tokens:
            return int(max(in_a_group, tokens * values * itemsize * _LAYER_VALUES[plan.compiled]))
        in_a_tile = plan.tile_tokens * values * itemsize * _LAYER_VALUES[False]
        return int(max(in_a_group, in_a_tile + tokens * self.hidden_bytes * _TILED_HIDDEN_STATES))


def _gradient_bytes(unit: Unit) -> int:
    return sum(block.bytes for block in unit.trained_blocks)
