"""A micro-batch of random rows for the kernel check, of which the last few are also run alone on the plain path.

Rows do not affect one another. So if only those few have an output gradient, the whole micro-batch must give the same
gradients as they do alone, and the fast path is checked at its real size for the price of a few short rows.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatune_engine.data.examples import Row
from megatune_engine.layers.batches import MicroBatch, make_micro_batches
from megatune_engine.layers.masks import AttentionSpan, RowMask
from megatune_engine.layers.outer_model import OuterModel
from megatune_engine.layers.trace import EMBEDDING, Trace
from megatune_engine.layers.trees import map_leaves
from megatune_engine.store.units import Weights
from megatune_engine.streaming.activations import Activations
from megatune_engine.streaming.checks.self_check import StreamingMode, random_rows
from megatune_engine.streaming.micro_batch_state import MicroBatchState
from megatune_engine.system.compiler import UNCOMPILED, Compiler

_COMPARED_ROWS = 3
# A real window is longer than these rows. The kernel takes it as an argument, so a short one tries the same code.
_WINDOW = 100


@dataclass(frozen=True)
class ComparedRow:
    alone: MicroBatchState
    shape: torch.Size  # of the micro-batch that it is in
    line: int
    start: int

    def cut(self, tensor: Tensor) -> Tensor:
        """This row's part of a tensor of the whole micro-batch, as a view."""
        lines, length = self.shape
        tokens = tensor.shape.index(length)
        line = tensor.narrow(tensor.shape[:tokens].index(lines), self.line, 1)
        return line.narrow(tokens, self.start, self.alone.batch.lengths[0])


class Probe:
    def __init__(
        self,
        lengths: Sequence[int],
        seed: int,
        mode: StreamingMode,
        weights: Weights,
        activations: Activations,
        compiler: Compiler,
    ) -> None:
        """`lengths` has the longest first, and `weights` are those before the layers."""
        device = next(iter(weights.values())).device
        vocabulary = mode.head.skeleton.model.config.get_text_config().vocab_size
        rows = random_rows(lengths, vocabulary, seed)

        def batch_of(members: Sequence[Row]) -> MicroBatch:
            capacity = len(members) * lengths[0]
            return make_micro_batches(
                members, capacity=capacity, packing=mode.packing, last_token_only=False, device=device
            )[0]

        batch = batch_of(rows)
        self.trace, embedded = _embed(mode.head.outer_model, batch, weights)
        self.state = MicroBatchState(0, batch, self.trace, activations, compiler)
        self.state.put_outputs(EMBEDDING, embedded)
        self.rows = []
        for index in range(len(rows))[-_COMPARED_ROWS:]:
            alone = batch_of([rows[index]])
            state = MicroBatchState(0, alone, _embed(mode.plain, alone, weights)[0], activations, UNCOMPILED)
            line, start = divmod(sum(batch.lengths[:index]), batch.tokens.shape[1])
            self.rows.append(ComparedRow(state, batch.tokens.shape, line, start))

    def cut(self, tensor: Tensor) -> Tensor:
        """The compared rows' parts of a tensor, flat."""
        return torch.cat([row.cut(tensor).flatten() for row in self.rows])


def _embed(model: OuterModel, batch: MicroBatch, weights: Weights) -> tuple[Trace, list[Tensor]]:
    model.set_dropout(False)
    trace, embedded = model.embed(batch, weights)

    def narrowed(leaf: Any) -> Any:
        if isinstance(leaf, RowMask) and leaf.span.window:
            return RowMask.of(batch, AttentionSpan(window=min(leaf.span.window, _WINDOW)))
        return leaf

    return dataclasses.replace(trace, calls=map_leaves(narrowed, trace.calls)), list(embedded.values())
