"""A batch of sequences that grow a token at a time, through the model's own forward and cache."""

import functools
import inspect
import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel, StaticCache, StaticLayer

from megatune_engine.errors import ModelError
from megatune_engine.generation.inference_model import forward_only


class Decoder:
    """Works for every family. The cache grows with the sequences."""

    worth_shrinking_at = 0.8  # the share of rows that still run

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._cache_argument = _cache_argument(model)
        # The few families with a cache class of their own make one in their first pass.
        self._cache: Cache = (
            DynamicCache(config=model.config) if model._supports_default_dynamic_cache() else None
        )
        self._mask = self._positions = torch.empty(0)

    def start(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        """The logits after each prompt. Equal prompts are computed once."""
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        width = max(map(len, distinct))
        tokens = torch.tensor([(0,) * (width - len(p)) + p for p in distinct], device=self._device)
        lengths = torch.tensor([[len(prompt)] for prompt in distinct], device=self._device)
        positions = torch.arange(width, device=self._device) - (width - lengths)
        self._mask, self._positions = (positions >= 0).long(), lengths
        logits = self._forward(tokens, positions.clamp(min=0))
        rows = torch.tensor([distinct[prompt] for prompt in prompts], device=self._device)
        self.keep(rows)
        return logits[rows]

    def advance(self, tokens: Tensor) -> Tensor:
        """Append one token to each row, and give the logits for the next."""
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._step(tokens[:, None])

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows only. A row may be named several times."""
        self._cache.reorder_cache(rows)
        self._mask, self._positions = self._mask[rows], self._positions[rows]

    def _step(self, tokens: Tensor) -> Tensor:
        logits = self._forward(tokens, self._positions)
        self._positions += 1
        return logits

    @forward_only()
    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        output = self._model(
            input_ids=tokens,
            attention_mask=self._mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_argument: self._cache},
        )
        self._cache = getattr(output, self._cache_argument)
        return output.logits[:, -1]


class GraphedDecoder(Decoder):
    """Replays each step as a CUDA graph over a cache of fixed size, since launching its kernels takes longer
    than running them. `waits_on_host` turns true for a model that cannot be captured, which then runs eagerly.
    """

    worth_shrinking_at = 0.25  # shrinking means capturing again

    def __init__(self, model: PreTrainedModel, device: torch.device, length: int) -> None:
        super().__init__(model, device)
        self.waits_on_host = False
        self._length = -(-length // 16) * 16  # attention kernels copy a mask of any other width
        self._cache = StaticCache(model.config, self._length)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._tokens = self._logits = torch.empty(0)

    @staticmethod
    def suits(model: PreTrainedModel) -> bool:
        """Other kinds of cache keep counts in Python, which a replay would not advance."""
        if not (model._can_compile_fullgraph and model._supports_default_dynamic_cache()):
            return False
        return all(type(layer) is StaticLayer for layer in StaticCache(model.config, 1).layers)

    def start(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        logits = super().start(prompts)
        # Causality hides the places that are not yet filled, so the mask need never change.
        self._mask = F.pad(self._mask, (0, self._length - self._mask.shape[1]), value=1)
        return logits

    def advance(self, tokens: Tensor) -> Tensor:
        if self._graph is not None:
            self._tokens.copy_(tokens[:, None])
            self._graph.replay()
            return self._logits
        self._tokens = tokens[:, None].clone()
        if self.waits_on_host or self._device.type != "cuda":
            return self._step(self._tokens)
        return self._step_and_capture()

    def keep(self, rows: Tensor) -> None:
        self._graph = None
        super().keep(rows)

    def _step_and_capture(self) -> Tensor:
        """The eager step warms the stream up. Capturing runs no kernel, so it does not advance the cache."""
        stream = _capture_stream(self._device)
        torch.cuda.synchronize(self._device)
        with warnings.catch_warnings(record=True, action="always") as caught, torch.cuda.stream(stream):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                logits = self._step(self._tokens)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize(self._device)
        self.waits_on_host = any("called a synchronizing" in str(warning.message) for warning in caught or [])
        if not self.waits_on_host:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._logits = self._step(self._tokens)
        return logits


def _cache_argument(model: PreTrainedModel) -> str:
    """Checked, since a forward that takes any keyword would ignore a cache and forget the prompt in silence."""
    for name in ("cache", "past_key_values"):
        if name in inspect.signature(model.forward).parameters:
            return name
    raise ModelError(f"{type(model).__name__} takes no cache, so it cannot generate replies.", param="model")


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
