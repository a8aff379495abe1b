"""A cache of fixed size, in which each sequence has a slot and a length of its own.

A slot of a layer with attention is a ring: position p is kept at p modulo its size. That size is the window, if the
layer has one, so the oldest key is overwritten just as it leaves the window. Attention does not depend on the order
of its keys, and so it only needs to know how many a slot holds. A recurrent layer's slot is its state.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, cache_utils

_KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)


class _Entry(NamedTuple):
    """Where one of transformers' cache layers keeps a tensor, whose first dimension is the batch."""

    layer: Any
    table: dict[Any, Tensor]
    key: Any

    @property
    def tensor(self) -> Tensor:
        return self.table[self.key]

    @property
    def is_ring(self) -> bool:
        return self.key in ("keys", "values")


class SlotCache(Cache):
    """It takes its layers, shapes and dtypes from `like`, a cache after a prefill. No sequence may outgrow `length`."""

    def __init__(self, like: Cache, slots: int, length: int) -> None:
        unknown = [each for each in getattr(like, "layers", ()) if type(each) not in _KNOWN_LAYERS]
        if type(like) is not DynamicCache or unknown:
            raise NotImplementedError(
                f"it keeps a cache of its own kind, {type([*unknown, like][0]).__name__}"
            )
        # The layers are copied without their tensors.
        same = {id(entry.tensor): entry.tensor for entry in _entries(like)}
        super().__init__(layers=copy.deepcopy(like.layers, same))
        self.positions = torch.empty(0)  # of the token that each slot in use is given next
        self._entries = list(_entries(self))
        self._storage = [
            entry.tensor.new_zeros(slots, *_slot_shape(entry, length)) for entry in self._entries
        ]
        self.use(slots)

    def use(self, count: int) -> None:
        """Show the model the first `count` slots."""
        for entry, stored in zip(self._entries, self._storage, strict=True):
            entry.table[entry.key] = stored[:count]

    def fill(self, slots: Tensor, prefilled: Cache, rows: Tensor, lengths: Tensor) -> None:
        """Copy `rows` of `prefilled` into `slots`. Those rows are padded on the left, and hold `lengths` tokens."""
        for entry, stored in zip(_entries(prefilled), self._storage, strict=True):
            if not entry.is_ring:
                stored[slots] = entry.tensor[rows]
                continue
            size, columns = stored.shape[2], entry.tensor.shape[2]
            # A windowed layer has dropped the one key that the next token will not see, so one place more is filled.
            places = torch.arange(min(size, columns + 1), device=stored.device)
            ages = (lengths[:, None] - 1 - places) % size
            newest = entry.tensor[rows[:, None], :, (columns - 1 - ages).clamp(min=0)]
            stored[slots, :, : len(places)] = newest.transpose(1, 2)

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for stored in self._storage:
            stored[targets] = stored[sources]

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """Add one token to each slot. Both go in as (slots, heads, 1, width), and the whole rings come out."""
        layer = self.layers[layer_idx]
        places = self.positions % layer.sliding_window if layer.is_sliding else self.positions
        for ring, new in ((layer.keys, keys), (layer.values, values)):
            ring.scatter_(2, places.view(-1, 1, 1, 1).expand_as(new), new.to(ring.dtype))
        return layer.keys, layer.values

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        """One for each slot. A model that computes with a single length then fails, and is not quietly wrong."""
        return self.positions

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """`slot_attention` builds no mask. It reads the first number as this layer's window, or 0 for none."""
        return getattr(self.layers[layer_idx], "sliding_window", 0), 0


def _entries(cache: Cache) -> Iterator[_Entry]:
    for layer in cache.layers:
        own = vars(layer)
        yield from (_Entry(layer, own, key) for key in ("keys", "values") if own.get(key) is not None)
        for states in (own.get("conv_states", {}), own.get("recurrent_states", {})):
            yield from (_Entry(layer, states, key) for key, state in states.items() if state is not None)


def _slot_shape(entry: _Entry, length: int) -> tuple[int, ...]:
    if not entry.is_ring:
        return entry.tensor.shape[1:]
    _, heads, _, width = entry.tensor.shape
    return heads, min(length, getattr(entry.layer, "sliding_window", length)), width
