"""What the model's own forward pass gives each layer, recorded so that the layers can run later, one by one."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatune_engine.layers.batches import MicroBatch
from megatune_engine.layers.masks import AttentionSpan, RowMask
from megatune_engine.layers.templates import Arguments, OutputSpec
from megatune_engine.layers.trees import leaves, map_leaves

EMBEDDING = -1
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)


@dataclass(frozen=True)
class Slot:
    """Names a tensor that flows between layers."""

    source: int  # a layer, or EMBEDDING
    index: int  # among its outputs


@dataclass(frozen=True)
class Trace:
    """How one micro-batch goes through the layers."""

    calls: list[Arguments]  # each layer's, with slots for the tensors that flow
    inputs: list[list[Slot]]  # the slots in each, and last the one that the head reads

    @functools.cached_property
    def readers(self) -> dict[Slot, list[int]]:
        readers: dict[Slot, list[int]] = {}
        for layer, slots in enumerate(self.inputs):
            for slot in slots:
                readers.setdefault(slot, []).append(layer)
        return readers

    def outputs_of(self, source: int) -> list[Slot]:
        return [slot for slot in self.readers if slot.source == source]


def hidden_state(arguments: Arguments) -> Tensor:
    return arguments[0] if 0 in arguments else arguments["hidden_states"]


class StopForward(Exception):  # noqa: N818
    """The part of the forward pass that was wanted is done."""


class Tracer:
    """Records each layer's arguments, and returns placeholders: NaNs that take no memory, known by their address."""

    def __init__(self, batch: MicroBatch, output_specs: list[OutputSpec]) -> None:
        self.embedded: dict[Slot, Tensor] = {}
        self._output_specs = output_specs
        self._calls: list[Arguments] = []
        self._placeholders: dict[int, tuple[Slot, Tensor]] = {}
        self._mask = functools.cache(functools.partial(RowMask.of, batch))

    def record(self, layer: int, arguments: Arguments) -> Any:
        hidden = hidden_state(arguments)
        if layer == 0:
            self.embedded[Slot(EMBEDDING, 0)] = hidden
        elif hidden.data_ptr() not in self._placeholders:
            raise NotImplementedError("it changes the hidden state between layers")
        self._calls.append(map_leaves(self._note, arguments))
        if layer == len(self._output_specs) - 1:
            raise StopForward

        indices = itertools.count()

        def answer(is_tensor: bool | None) -> Tensor | None:
            slot = Slot(layer, next(indices))
            if not is_tensor:
                return None
            placeholder = hidden.new_full((), torch.nan).expand(hidden.shape)
            self._placeholders[placeholder.data_ptr()] = slot, placeholder
            return placeholder

        output = map_leaves(answer, self._output_specs[layer].output)
        for (argument, key), value in self._output_specs[layer].writes.items():
            arguments[argument][key] = map_leaves(answer, value)
        return output

    def trace(self) -> Trace:
        if len(self._calls) != len(self._output_specs):
            raise NotImplementedError("it skips layers at random")
        inputs = [
            list(dict.fromkeys(leaf for leaf in leaves(call) if isinstance(leaf, Slot)))
            for call in self._calls
        ]
        return Trace(self._calls, [*inputs, [Slot(len(self._calls) - 1, 0)]])

    def _note(self, leaf: Any) -> Any:
        if isinstance(leaf, AttentionSpan):
            return self._mask(leaf)
        if not isinstance(leaf, Tensor):
            if not isinstance(leaf, _CONSTANTS):
                raise NotImplementedError(
                    f"its layers share a {type(leaf).__name__}, which may hide gradients"
                )
            return leaf
        if leaf.data_ptr() in self._placeholders:
            return self._placeholders[leaf.data_ptr()][0]
        known = next((slot for slot, tensor in self.embedded.items() if tensor is leaf), None)
        if known is None and leaf.requires_grad:
            known = Slot(EMBEDDING, len(self.embedded))
            self.embedded[known] = leaf
        return known or leaf
