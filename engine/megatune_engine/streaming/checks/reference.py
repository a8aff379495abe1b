"""The reference for the self-check: the model's own forward pass, with each layer's weights loaded as it is reached."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatune_engine.data.examples import Row
from megatune_engine.layers.outer_model import call_model, working_copy
from megatune_engine.layers.templates import OutputSpec, gather_arguments, tensor_flags
from megatune_engine.layers.trees import MAPPINGS, leaves, map_leaves
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.store.units import Unit, relative_to
from megatune_engine.streaming.experts_on_demand import experts_on_demand
from megatune_engine.streaming.head import HeadKind
from megatune_engine.streaming.weight_feed import WeightFeed


@dataclass(frozen=True)
class ReferenceOutput:
    scores: Tensor  # of every token but the last
    router_loss: Tensor | None
    output_specs: list[OutputSpec]
    head: HeadKind


@torch.no_grad()
def run_reference(skeleton: Skeleton, feed: WeightFeed, row: Row) -> ReferenceOutput:
    """Eager attention, because it is each model's definition: fused kernels drop soft caps and sinks."""
    if any(alias.startswith(f"{skeleton.layers_path}.") for alias in skeleton.aliases):
        raise NotImplementedError("its layers share weights")
    device, units = feed.streams.device, feed.store.units
    model = working_copy(skeleton, "eager", device).eval()
    outer = _OuterWeights(feed)
    output_specs: list[OutputSpec] = []
    head_outputs: list[Tensor] = []

    def run_layer(index: int, layer: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        if index != len(output_specs):
            raise NotImplementedError("it calls a layer twice, or out of order")
        outer.hold_only(None)
        arguments = gather_arguments(args, kwargs)
        shared = {name: value for name, value in arguments.items() if isinstance(value, MAPPINGS)}
        before = {name: dict(mapping) for name, mapping in shared.items()}
        call = functools.partial(forward, *args, **kwargs)
        output, adds_experts = _with_weights(
            layer, f"{skeleton.layers_path}.{index}", units.layers[index], feed, call
        )
        writes = {
            (name, key): tensor_flags(value)
            for name, mapping in shared.items()
            for key, value in mapping.items()
            if value is not before[name].get(key)
        }
        output_specs.append(OutputSpec(tensor_flags(output), writes, adds_experts))
        if len(output_specs) == len(units.layers):
            outer.hold_only(units.head)
        return output

    head = model.get_submodule(skeleton.head_path)
    head.register_forward_hook(lambda _module, _args, output: head_outputs.append(output.clone()))

    tokens = torch.from_numpy(row.tokens).long().to(device)
    asked = {"output_router_logits": True} if skeleton.router_loss_weight else {}
    with contextlib.ExitStack() as stack:
        for index, layer in enumerate(model.get_submodule(skeleton.layers_path)):
            layer.forward = functools.partial(run_layer, index, layer, layer.forward)
            # Left in place it is a reference cycle, which would keep the head's weights on the GPU.
            stack.callback(delattr, layer, "forward")
        outer.hold_only(units.embedding)
        output = call_model(model, skeleton, outer.weights, input_ids=tokens[None], **asked)
    if len(output_specs) != len(units.layers) or len(head_outputs) != 1:
        raise NotImplementedError("it does not call each layer and then its head, once each")
    if not head_outputs[0].isfinite().all():
        raise NotImplementedError("its own forward pass is not finite, so its weights may be damaged")

    router_loss = getattr(output, "aux_loss", None) if asked else None
    if head is not model.get_output_embeddings():
        return ReferenceOutput(head_outputs[0][0, :-1, 0], router_loss, output_specs, "scalar")
    scores = output.logits[0, :-1].float().log_softmax(-1).gather(-1, tokens[1:, None])[:, 0]
    untouched = torch.equal(output.logits.float(), head_outputs[0].float())
    return ReferenceOutput(scores, router_loss, output_specs, "logits" if untouched else "finished")


class _OuterWeights:
    """The weights outside the layers. Until its turn comes, the embedding or the head is zeros that take no memory."""

    def __init__(self, feed: WeightFeed) -> None:
        self._feed, units = feed, feed.store.units
        self._absent = {
            name: torch.zeros((), device=feed.streams.device).expand(spec.shape)
            for block in (*units.embedding.blocks, *units.head.blocks)
            for name, spec in block.tensors.items()
        }
        self.weights = feed.hold(units.root) | {name: zeros.detach() for name, zeros in self._absent.items()}

    def hold_only(self, unit: Unit | None) -> None:
        for name, value in (self._absent | (self._feed.hold(unit) if unit else {})).items():
            self.weights[name].data = value


def _with_weights(
    layer: nn.Module, path: str, unit: Unit, feed: WeightFeed, call: Callable[[], Any]
) -> tuple[Any, bool]:
    """The result of `call`, and whether the layer only adds its experts' output to it."""
    own = relative_to(path, feed.hold(unit.without_experts))
    empty = {name: tensor for name, tensor in layer.state_dict().items() if name in own}
    layer.requires_grad_(False).load_state_dict(own, strict=False, assign=True)
    try:
        if not unit.expert_count:
            return call(), False
        of_experts: list[Tensor] = []

        def track(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
            of_experts.append(output.requires_grad_())
            return output.clone()

        with experts_on_demand(layer, path, unit, feed) as experts, torch.enable_grad():
            experts.register_forward_hook(track)
            output = call()
        if len(of_experts) != 1:
            raise NotImplementedError("a layer does not call its experts once")
        detached = map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, output)
        return detached, _only_adds(of_experts[0], leaves(output))
    finally:
        layer.load_state_dict(empty, strict=False, assign=True)


def _only_adds(term: Tensor, outputs: list[Any]) -> bool:
    """Whether the first output's gradient reaches `term` unchanged, and no other output depends on it."""
    first, *others = outputs
    if first.numel() != term.numel() or any(
        isinstance(each, Tensor) and each.requires_grad for each in others
    ):
        return False
    gradient = torch.linspace(1, 2, first.numel(), device=first.device).view_as(first)
    (found,) = torch.autograd.grad(first, term, gradient)
    return torch.equal(found.flatten(), gradient.flatten())
