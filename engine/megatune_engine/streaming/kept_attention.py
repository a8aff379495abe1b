"""Selective activation checkpointing for very long rows: attention's results are kept, and not computed again.

They take about as much memory as the layer's input, and on such a row they are nearly all of its forward pass. They
join the step's activations, and so may wait in host memory.

Only uncompiled layers may do this. The backward pass divides by the kept softmax denominators, so its queries and keys
must equal the forward pass's bit for bit: where scores are large, one rounding changes a probability several times
over. Two compiled graphs may round differently.
"""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

from megatune_engine.layers.kernels.attention_results import AttentionResults
from megatune_engine.layers.masks import AttentionSpan, RowMask
from megatune_engine.layers.templates import LayerInputs
from megatune_engine.layers.trees import map_leaves
from megatune_engine.streaming.activations import Activations


class KeptAttention:
    """One step's kept results, until they fill `budget` bytes. A key names one micro-batch in one layer."""

    def __init__(self, activations: Activations, budget: int) -> None:
        self._activations, self._room = activations, budget
        self._counts: dict[Hashable, int] = {}

    @contextlib.contextmanager
    def recording(self, key: Hashable, call: LayerInputs) -> Iterator[LayerInputs]:
        """Gives the call for the layer's forward pass."""
        results = AttentionResults()
        yield _with_results(call, results)
        size = sum(tensor.nbytes for tensor in results.tensors)
        if size <= self._room:
            self._room -= size
            self._counts[key] = len(results.tensors)
            for index, tensor in enumerate(results.tensors):
                self._activations.put((self, key, index), tensor)
        results.tensors.clear()  # the call may outlive their turn on the GPU

    def replaying(self, key: Hashable, call: LayerInputs) -> LayerInputs:
        """The call for the layer's recomputation."""
        kept = [self._activations.take((self, key, index)) for index in range(self._counts.pop(key, 0))]
        return _with_results(call, AttentionResults(kept)) if kept else call


def _with_results(call: LayerInputs, results: AttentionResults) -> LayerInputs:
    def attach(leaf: Any) -> Any:
        # Attention within a window or a chunk is too cheap to be worth the memory.
        sees_whole_row = isinstance(leaf, RowMask) and leaf.span == AttentionSpan()
        return dataclasses.replace(leaf, results=results) if sees_whole_row else leaf

    return call._replace(arguments=map_leaves(attach, call.arguments))
