"""The model around its layers. Its own forward pass runs, with stubs in the layer list.

So embeddings, masks, rotary tables, the final norm and any cap on the logits all stay the model's own code.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers import PreTrainedModel

from megatune_engine.layers.attention import FUSED
from megatune_engine.layers.batches import MicroBatch
from megatune_engine.layers.kernels import experts
from megatune_engine.layers.routers import Routing
from megatune_engine.layers.stub import Stub
from megatune_engine.layers.templates import Arguments, LayerTemplate, OutputSpec, gather_arguments
from megatune_engine.layers.trace import Slot, StopForward, Trace, Tracer, hidden_state
from megatune_engine.layers.trees import map_leaves
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.store.units import Weights, group_into_units


def working_copy(skeleton: Skeleton, attention: str | None, device: torch.device) -> PreTrainedModel:
    """A copy to change freely, still with no weights. With no `attention`, it keeps transformers' choice."""
    model = copy.deepcopy(skeleton.model)
    if attention:
        model.set_attn_implementation(attention)
    # transformers' own code for experts would not see their adapters.
    has_adapted_experts = skeleton.lora and skeleton.lora.experts
    if attention == FUSED or (attention is None and has_adapted_experts):
        experts.install(model)
    _stop_sharing_unread_keys(model)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_meta:
                module._buffers[name] = buffer.to(device)
    return model


def _stop_sharing_unread_keys(model: PreTrainedModel) -> None:
    """Some layers store their keys and values for later layers even if none reads them.

    Turning that off lets them share the other layers' compiled graphs.
    """
    sharing = [module for module in model.modules() if hasattr(module, "is_kv_shared_layer")]
    if not any(module.is_kv_shared_layer for module in sharing):
        for module in sharing:
            module.store_full_length_kv = False


def call_model(model: PreTrainedModel, skeleton: Skeleton, weights: Weights, **inputs: Any) -> Any:
    tied = {alias: weights[name] for alias, name in skeleton.aliases.items() if name in weights}
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        inputs.setdefault("output_router_logits", False)
    return functional_call(model, weights | tied, (), inputs | {"use_cache": False}, tie_weights=False)


class OuterModel:
    def __init__(
        self, skeleton: Skeleton, model: PreTrainedModel, outputs: list[OutputSpec], routing: Routing | None
    ) -> None:
        self.routing = routing
        self.head = model.get_submodule(skeleton.head_path)
        self._skeleton, self._model = skeleton, model
        embedding = group_into_units(skeleton).embedding
        self._tables = {
            name: shape for block in embedding.blocks for name, (_, shape) in block.places.items()
        }
        self._on_layer: Callable[[int, Arguments], Any]
        self.decoder = model.get_submodule(skeleton.layers_path.rpartition(".")[0])
        width = model.config.get_text_config().hidden_size
        stack = model.get_submodule(skeleton.layers_path)
        fused = model.config.get_text_config()._attn_implementation == FUSED
        self.layers = [
            LayerTemplate(module, f"{skeleton.layers_path}.{index}", outputs[index], routing, width, fused)
            for index, module in enumerate(stack)
        ]
        for index, layer in enumerate(self.layers):
            stack[index] = Stub(layer.module, functools.partial(self._visit, index))

    def set_dropout(self, on: bool) -> None:
        for module in (self._model, *(layer.module for layer in self.layers)):
            if module.training != on:
                module.train(on)

    def embed(self, batch: MicroBatch, weights: Weights) -> tuple[Trace, dict[Slot, Tensor]]:
        """Run up to the layers. Returns their arguments, and the tensors that flow into them from here."""
        tracer = Tracer(batch, [layer.output_spec for layer in self.layers])
        with contextlib.suppress(StopForward):
            self._run(batch.tokens, batch.positions, weights, tracer.record)
        return tracer.trace(), tracer.embedded

    def features(self, batch: MicroBatch, weights: Weights, hidden: Tensor) -> Tensor:
        """Run on from the last layer's output to the head's input."""
        found: list[Tensor] = []

        def stop(_: nn.Module, args: tuple[Tensor]) -> NoReturn:
            found.append(args[0])
            raise StopForward

        with self.head.register_forward_pre_hook(stop), contextlib.suppress(StopForward):
            self._run(
                batch.tokens, batch.positions, weights, lambda layer, _: self._fake_output(layer, hidden)
            )
        return found[0].flatten(0, 1)

    def finish(self, weights: Weights, features: Tensor) -> Tensor:
        """Logits of `features`, through whatever the model does after its head."""
        one = torch.zeros((1, 1), dtype=torch.long, device=features.device)
        with self.head.register_forward_pre_hook(lambda *_: (features[None],)):
            return self._run(
                one, one, weights, lambda layer, call: self._fake_output(layer, hidden_state(call))
            ).logits[0]

    def _run(self, tokens: Tensor, positions: Tensor, weights: Weights, on_layer: Callable) -> Any:
        self._on_layer = on_layer
        # At the head's turn the embedding is not on the GPU, and has no bearing on the result.
        zero = next(iter(weights.values())).new_zeros(())
        absent = {name: zero.expand(shape) for name, shape in self._tables.items() if name not in weights}
        # Rows are padded on the right, so no token sees padding. With no mask at all, transformers would
        # search the positions for packed rows, and wait for the GPU to answer.
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
        try:
            return call_model(self._model, self._skeleton, absent | weights, **inputs)
        finally:
            del self._on_layer

    def _visit(self, layer: int, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_layer(layer, gather_arguments(args, kwargs))

    def _fake_output(self, layer: int, hidden: Tensor) -> Any:
        values = itertools.chain([hidden], (hidden.new_full((), torch.nan) for _ in itertools.count()))
        return map_leaves(lambda is_tensor: is_tensor and next(values), self.layers[layer].output_spec.output)
