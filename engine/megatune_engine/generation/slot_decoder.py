"""Decoding over a cache of slots. Rows come and go while others run, and a pass keeps its shapes as they do."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from megatune_engine.generation.cuda_graph import CudaGraphRunner
from megatune_engine.generation.decoder import PaddedDecoder, cache_argument, without_repeats
from megatune_engine.generation.inference_model import forward_only
from megatune_engine.generation.slot_cache import SlotCache
from megatune_engine.layers.kernels import linear_attention
from megatune_engine.layers.slot_attention import attending_to_slots

# A CUDA graph covers a fixed number of slots, and capturing a new one costs about ten passes. So free slots are
# computed for nothing until only this share of them is in use.
_NARROWED_AT = 1 / 4


class SlotDecoder:
    """For up to `slots` rows of up to `length` tokens. `graphed` needs weights that stay on the GPU."""

    refills = True

    def __init__(
        self, model: PreTrainedModel, device: torch.device, *, slots: int, length: int, graphed: bool
    ) -> None:
        self._model, self._device, self._slots, self._length = model, device, slots, length
        self._graphed = graphed
        self._cache_argument = cache_argument(model)
        self._options = {"state_in_place": True} if linear_attention.install(model) else {}
        self._cache: SlotCache | None = None
        self._positions: dict[int, int] = {}  # of each row's next token, by its slot and in the rows' order
        self._inputs = torch.empty(2, 0)  # the token and the position of each slot that a pass covers
        self._graph: CudaGraphRunner | None = None
        self.waits_on_host = False  # whether a pass synchronizes with the host, and so cannot be graphed

    def add(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        distinct, rows = without_repeats(prompts)
        reader = PaddedDecoder(self._model, self._device)
        logits = reader.prefill(distinct)
        if self._cache is None:
            self._cache = SlotCache(reader.cache, self._slots, self._length)
        slots = [slot for slot in range(self._slots) if slot not in self._positions][: len(prompts)]
        lengths = [len(prompt) for prompt in prompts]
        self._positions |= zip(slots, lengths, strict=True)
        self._cache.fill(self._tensor(slots), reader.cache, self._tensor(rows), self._tensor(lengths))
        return logits[rows]

    def advance(self, tokens: Sequence[int]) -> Tensor:
        self._fit_width()
        # Idle slots all get the same input, so that they choose few experts.
        inputs, slots = torch.zeros_like(self._inputs, device="cpu"), list(self._positions)
        inputs[:, slots] = torch.tensor([tokens, list(self._positions.values())])
        self._inputs.copy_(inputs)
        rows = self._tensor(slots)
        self._positions = {slot: position + 1 for slot, position in self._positions.items()}
        if self._graph is None:
            return self._forward()[rows]
        logits = self._graph.run(self._forward)
        if self._graph.waits_on_host:
            self._graph, self._graphed, self.waits_on_host = None, False, True
        return logits[rows]

    def keep(self, rows: Sequence[int]) -> None:
        slots = list(self._positions)
        self._positions = {slots[row]: self._positions[slots[row]] for row in rows}

    def _fit_width(self) -> None:
        """A pass covers the first slots. If those are too few or too many, gather the rows at the front."""
        assert self._cache is not None
        count, width = len(self._positions), self._inputs.shape[1]
        is_too_wide = count <= _NARROWED_AT * width if self._graphed else count < width
        if max(self._positions) < width and not is_too_wide:
            return
        gaps = (slot for slot in range(count) if slot not in self._positions)
        moves = {slot: next(gaps) for slot in self._positions if slot >= count}
        if moves:
            self._cache.move(self._tensor(list(moves)), self._tensor(list(moves.values())))
        self._positions = {moves.get(slot, slot): position for slot, position in self._positions.items()}
        self._inputs = torch.zeros((2, count), dtype=torch.long, device=self._device)
        self._cache.use(count)
        self._cache.positions = self._inputs[1]
        self._graph = CudaGraphRunner(self._device) if self._graphed and self._device.type == "cuda" else None

    @forward_only()
    def _forward(self) -> Tensor:
        tokens, positions = self._inputs[:, :, None]
        with attending_to_slots(self._model):
            output = self._model(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),  # unread, but some models would make their own
                position_ids=positions,
                use_cache=True,
                **{self._cache_argument: self._cache},
                **self._options,
            )
        return output.logits[:, -1]

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self._device)
