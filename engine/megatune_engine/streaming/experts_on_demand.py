"""Experts for a plain forward pass, such as generation: only those that its tokens choose are fetched."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.func import functional_call

from megatune_engine.layers.expert_groups import Dispatch, Routed, as_group
from megatune_engine.layers.stub import Stub
from megatune_engine.models.experts import separable_experts
from megatune_engine.store.units import Unit, Weights, relative_to
from megatune_engine.streaming.weight_feed import WeightFeed

_GROUP_PARAMETERS = 2**27
_COPIES_AT_ONCE = 8192


def on_demand_group(unit: Unit) -> Unit:
    """The largest group that is fetched from a layer."""
    size = max(1, _GROUP_PARAMETERS // unit.expert_group([0]).parameters)
    return unit.expert_group(range(min(size, unit.expert_count)))


@contextlib.contextmanager
def experts_on_demand(layer: nn.Module, path: str, unit: Unit, feed: WeightFeed) -> Iterator[nn.Module]:
    """Replace the experts of the `layer` at `path` by a stub that fetches their weights, and yield that stub."""
    own_path = separable_experts(layer)
    assert own_path
    experts = layer.get_submodule(own_path)
    group_size = len(on_demand_group(unit).experts)
    run = functools.partial(_run, experts, f"{path}.{own_path}", unit, group_size, feed)
    stub = Stub(experts, lambda *args, **kwargs: run(Routed(*args, *kwargs.values())))
    layer.set_submodule(own_path, stub)
    try:
        yield stub
    finally:
        layer.set_submodule(own_path, experts)


@torch.no_grad()
def _run(
    experts: nn.Module, path: str, unit: Unit, group_size: int, feed: WeightFeed, routed: Routed
) -> Tensor:
    dispatch = Dispatch(routed.chosen, unit.expert_count, group_size, only_chosen=True)
    total = torch.zeros_like(routed.hidden, dtype=torch.float32)

    def add(group: tuple[int, ...], weights: Weights) -> None:
        own = relative_to(path, weights)
        with as_group(experts, len(group)):
            for copies in dispatch.copies(group, _COPIES_AT_ONCE):
                copies.add_to(total, functional_call(experts, own, tuple(copies.of(routed))))

    arrivals = feed.stream([unit.expert_group(group) for group in dispatch.groups])
    try:
        for group in dispatch.groups:
            add(group, next(arrivals))
    except BaseException:
        feed.streams.synchronize()  # an upload must not outlive its buffer
        raise
    return total.to(routed.hidden.dtype)
