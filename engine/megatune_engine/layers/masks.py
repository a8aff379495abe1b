"""What stands in for a dense attention mask: where rows start and end, and how far back a token sees.

The model asks for its masks as usual and is handed an `AttentionSpan`, which `RowMask.of` completes for a micro-batch.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatune_engine.layers.batches import MicroBatch
from megatune_engine.layers.kernels import fused_attention
from megatune_engine.layers.kernels.attention_results import AttentionResults

# cuDNN's kernel for rectangles is the fastest, but plans anew for every shape. On a row this long that pays.
_LONG_ROW = 8192


@dataclass(frozen=True)
class AttentionSpan:
    """How far back a token sees within its row."""

    window: int | None = None
    chunk: int | None = None

    def __getitem__(self, index: tuple[object, ...]) -> Self:
        """Some models cut their masks down to the tokens that need logits, which here is all of them."""
        if any(part not in (..., slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("it cuts its attention mask")
        return self


@dataclass(frozen=True)
class RowMask:
    lengths: tuple[int, ...]  # of the runs of tokens that attend among themselves
    span: AttentionSpan
    window: int | None  # the span's, if any run is longer
    boundaries: Tensor  # the running sum of `lengths`
    layout: Tensor  # a `RowLayout`
    equal_rows: int  # how many there are if they form a rectangle with no window, and otherwise 0
    results: AttentionResults | None = None  # for one layer's call, if they are to be kept or have been

    @classmethod
    def of(cls, batch: MicroBatch, span: AttentionSpan) -> Self:
        lengths = batch.lengths
        if chunk := span.chunk:
            lengths = tuple(
                min(chunk, length - start) for length in lengths for start in range(0, length, chunk)
            )
        longest = max(lengths)
        window = span.window if span.window and span.window < longest else None
        # cuDNN plans anew for each shape, so it gets only shapes that are likely to recur, or very long rows.
        repeats = batch.packed and (len(lengths) > 1 or longest >= _LONG_ROW)
        equal_rows = len(lengths) if min(lengths) == longest and not window else 0
        layout = fused_attention.RowLayout(longest, window or 0, equal_rows if repeats else 0)
        boundaries = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
        boundaries = boundaries.to(batch.tokens.device, non_blocking=True)
        return cls(lengths, span, window, boundaries, torch.tensor(layout), equal_rows)


def describe_mask(
    *, config: PreTrainedConfig, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> AttentionSpan:
    if use_vmap:
        raise NotImplementedError("it lays a pattern of its own over the causal mask")
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        return AttentionSpan(chunk=local_size)
    return AttentionSpan(window=local_size)
