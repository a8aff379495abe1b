"""A whole transformers model for forward passes, whose weights come from a weight feed.

What fits stays on the GPU for as long as the model is loaded, and the other layers stream in every pass.
Of such a layer's experts, only those that the pass chooses are fetched.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatune_engine.generation.inference_memory import InferenceMemory
from megatune_engine.generation.placement import Placement, free_gpu_bytes, place_on_cpu, place_on_gpu
from megatune_engine.layers.outer_model import working_copy
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.store.units import Weights, group_into_units
from megatune_engine.streaming.experts_on_demand import experts_on_demand
from megatune_engine.streaming.weight_feed import WeightFeed

# cuDNN plans anew for each shape, and here nearly every pass has a shape of its own.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class InferenceModel:
    """`module` has weights only inside `loaded`, so it cannot fall behind a model that is being trained."""

    def __init__(self, skeleton: Skeleton, device: torch.device) -> None:
        has_soft_cap = getattr(skeleton.model.config.get_text_config(), "attn_logit_softcapping", None)
        self.module = working_copy(skeleton, "eager" if has_soft_cap else None, device).eval()
        if getattr(config := self.module.config.get_text_config(), "output_router_logits", False):
            config.output_router_logits = False
        self.device = device
        self._units = units = group_into_units(skeleton)
        self.memory = InferenceMemory.of(self.module.config, units.dtype.itemsize)
        self._layers_path = skeleton.layers_path
        self._layers = self.module.get_submodule(skeleton.layers_path)
        # Where the modules keep each tensor: in several places, if it is tied.
        self._locations: dict[str, list[tuple[dict[str, Any], str]]] = {name: [] for name in skeleton.tensors}
        for name in (*skeleton.tensors, *skeleton.aliases):
            path, _, key = name.rpartition(".")
            owner = self.module.get_submodule(path)
            table = owner._parameters if key in owner._parameters else owner._buffers
            self._locations[skeleton.aliases.get(name, name)].append((table, key))
        self._no_weights = {}  # the meta tensors, which are put back after `loaded`
        for name, locations in self._locations.items():
            table, key = locations[0]
            self._no_weights[name] = table[key]
        self._shared = set(skeleton.aliases.values())

    def place(self, *, least: int, wanted: int, budget: int | None = None, replies: int = 1) -> Placement:
        """Decide which layers stay on the device. `place_on_gpu` explains the arguments."""
        # A layer that has a tied tensor cannot stream, since other modules read that tensor too.
        movable = [
            index
            for index, unit in enumerate(self._units.layers)
            if all(self._shared.isdisjoint(block.places) for block in unit.blocks)
        ]
        if budget is None and self.device.type == "cpu":
            return place_on_cpu(self._units, movable, least)
        budget = free_gpu_bytes(self.device) if budget is None else budget
        return place_on_gpu(self._units, movable, least=least, wanted=wanted, budget=budget, replies=replies)

    def can_replay(self, placement: Placement) -> bool:
        """Whether the GPU gets a pass's weights with no help from the host, as a CUDA graph needs."""
        return not placement.streamed_layers and not placement.on_demand(self._units)

    @contextmanager
    def loaded(self, feed: WeightFeed, placement: Placement = Placement()) -> Iterator[None]:  # noqa: B008 - frozen
        """Inside, `module` runs under `forward_only`. Afterwards the GPU is free again."""
        layers, fed = feed.store.units.layers, placement.fed_layers
        fed_units = {layers[index] for index in fed}
        held = [unit for unit in feed.store.units.in_order if unit not in fed_units]
        packed = [layers[index] for index in placement.packed_layers]
        feed = feed.with_resident(packed + held if self.device.type == "cpu" else packed)
        stream = feed.stream(list(placement.arriving(feed.store.units).values()), repeat=True)
        arrivals = zip(itertools.cycle(fed), stream)

        def bind_layer(wanted: int) -> None:
            """Its weights are the next to arrive, unless the last pass failed halfway. Then others are skipped."""
            self._bind(next(weights for index, weights in arrivals if index == wanted))

        with ExitStack() as stack:
            stack.callback(torch.cuda.empty_cache)
            stack.callback(self._bind, self._no_weights)
            stack.callback(stream.close)
            stack.callback(feed.streams.synchronize)  # an upload must not outlive its buffer
            for unit in held:
                self._bind(feed.hold(unit))
            for index in fed:
                hook = self._layers[index].register_forward_pre_hook(lambda *_, i=index: bind_layer(i))
                stack.enter_context(hook)
            for index in placement.on_demand(feed.store.units):
                path = f"{self._layers_path}.{index}"
                stack.enter_context(experts_on_demand(self._layers[index], path, layers[index], feed))
            yield

    def _bind(self, weights: Weights) -> None:
        for name, weight in weights.items():
            for table, key in self._locations[name]:
                table[key] = weight.detach()


@contextmanager
def forward_only() -> Iterator[None]:
    with torch.no_grad(), sdpa_kernel(_ATTENTION_BACKENDS):
        yield
