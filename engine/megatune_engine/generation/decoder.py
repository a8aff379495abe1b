"""A batch of sequences that grow a token at a time, through the model's own forward and cache."""

import inspect
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from megatune_engine.errors import ModelError
from megatune_engine.generation.inference_model import forward_only


class Decoder(Protocol):
    """Its rows are in the order in which they were added."""

    refills: bool  # whether rows can be added while others run

    def add(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        """Start a row for each prompt, and give the logits of their first tokens. Equal prompts are read once."""

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Append one token to each row, and give the logits for the next."""

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these rows only, in this order."""


class PaddedDecoder:
    """Works for every family. Its rows start together, padded on the left, and the cache grows with them."""

    refills = False

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._model, self._device = model, device
        self._cache_argument = cache_argument(model)
        self.cache: Cache | None = None
        self._mask = self._positions = torch.empty(0)

    def add(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        distinct, rows = without_repeats(prompts)
        logits = self.prefill(distinct)
        self.keep(rows)
        return logits[rows]

    def prefill(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        """Start again from these prompts, and give the logits after each."""
        # The few families with a cache class of their own make one in their first pass.
        is_usual = self._model._supports_default_dynamic_cache()
        self.cache = DynamicCache(config=self._model.config) if is_usual else None
        width = max(map(len, prompts))
        tokens = torch.tensor([(0,) * (width - len(p)) + p for p in prompts], device=self._device)
        lengths = torch.tensor([[len(prompt)] for prompt in prompts], device=self._device)
        positions = torch.arange(width, device=self._device) - (width - lengths)
        self._mask, self._positions = (positions >= 0).long(), lengths
        return self._forward(tokens, positions.clamp(min=0))

    def advance(self, tokens: Sequence[int]) -> Tensor:
        # With no attention, a mask is for the new tokens alone: Mamba would broadcast them over a longer one.
        earlier = self._mask[:, :0] if _is_recurrent(self.cache) else self._mask
        self._mask = F.pad(earlier, (0, 1), value=1)
        logits = self._forward(torch.tensor(tokens, device=self._device)[:, None], self._positions)
        self._positions += 1
        return logits

    def keep(self, rows: Sequence[int]) -> None:
        assert self.cache is not None
        index = torch.tensor(rows, dtype=torch.long, device=self._device)
        self.cache.reorder_cache(index)
        self._mask, self._positions = self._mask[index], self._positions[index]

    @forward_only()
    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        output = self._model(
            input_ids=tokens,
            attention_mask=self._mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_argument: self.cache},
        )
        self.cache = getattr(output, self._cache_argument)
        return output.logits[:, -1]


def _is_recurrent(cache: Cache | None) -> bool:
    return {type(layer) for layer in getattr(cache, "layers", ())} == {LinearAttentionLayer}


def without_repeats(prompts: Sequence[tuple[int, ...]]) -> tuple[list[tuple[int, ...]], list[int]]:
    """The distinct prompts, and each prompt's place among them."""
    places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
    return list(places), [places[prompt] for prompt in prompts]


def cache_argument(model: PreTrainedModel) -> str:
    """The keyword under which the model takes its cache. `**kwargs` would swallow a wrong one, and lose the prompt."""
    for name in ("cache", "past_key_values"):
        if name in inspect.signature(model.forward).parameters:
            return name
    raise ModelError(f"{type(model).__name__} takes no cache, so it cannot generate replies.", param="model")
