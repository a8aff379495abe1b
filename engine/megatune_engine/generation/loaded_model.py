"""A model in host memory, which borrows the GPU to write replies or to give log-probabilities."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatune_engine.checkpoints.loading import frozen_skeleton, load_frozen
from megatune_engine.data.examples import Row
from megatune_engine.generation.budget import SteadyBudget
from megatune_engine.generation.inference_model import InferenceModel, forward_only
from megatune_engine.generation.requests import Reply, Request
from megatune_engine.generation.sampler import Sampler
from megatune_engine.generation.sampling import Sampling
from megatune_engine.models.hub import ModelFiles
from megatune_engine.reports import Progress, Reporter
from megatune_engine.store.decoding import WeightDecoder
from megatune_engine.store.units import group_into_units
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.streams import Streams, compute_dtype

_TARGETS_A_PIECE = 2048  # whose logits are held at once
_BYTES_A_LOGIT = 12  # the head's output, any cap on it, and two copies in fp32


@dataclass(frozen=True)
class Query:
    """Asks how likely each of `candidates[n]` is to follow the first `lengths[n]` of `tokens`."""

    tokens: NDArray[np.integer]
    lengths: NDArray[np.integer]
    candidates: NDArray[np.integer]  # (len(lengths), any number)


class LoadedModel:
    def __init__(self, files: ModelFiles, streams: Streams, report: Reporter) -> None:
        skeleton, store = load_frozen(files, compute_dtype(on_gpu=streams.device.type == "cuda"), report)
        self._model = InferenceModel(skeleton, streams.device)
        self._head = self._model.module.get_submodule(skeleton.head_path)
        self._feed = WeightFeed(store, streams, decoder=WeightDecoder(report))
        self._sampler, self._report = Sampler(self._model, report), report
        self._budget = SteadyBudget(streams.device)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        return self._sampler.generate(self._feed, requests, sampling) if requests else []

    def summed_losses(self, rows: Sequence[Row]) -> list[float]:
        """Each row's cross-entropy, summed over its trained tokens."""
        pieces = [list(_pieces(row)) for row in rows]
        found = iter(self.log_probs([piece for its_pieces in pieces for piece in its_pieces]))
        return [sum((-next(found).sum().item() for _ in its_pieces), 0.0) for its_pieces in pieces]

    def log_probs(self, queries: Sequence[Query]) -> list[Tensor]:
        """For each query, a tensor in the shape of its `candidates`."""
        if not queries:
            return []
        order = sorted(range(len(queries)), key=lambda index: -len(queries[index].tokens))
        longest_first = [queries[index] for index in order]
        least, wanted = max(self._bytes([query]) for query in queries), self._bytes(longest_first)
        placement = self._model.place(least=least, wanted=wanted, budget=self._budget.bytes())
        found: list[Tensor] = []
        with self._model.loaded(self._feed, placement), forward_only():
            for batch in self._batches(longest_first, placement.working_bytes):
                found += self._read(batch)
                self._report(Progress("validating", len(found), len(queries), "rows"))
        return [found[place] for place in np.argsort(order)]

    def _batches(self, longest_first: Sequence[Query], working_bytes: int) -> Iterator[list[Query]]:
        """As large as memory allows, and never more than half padding."""
        waiting = deque(longest_first)
        while waiting:
            batch = [waiting.popleft()]
            while (
                waiting
                and 2 * len(waiting[0].tokens) > len(batch[0].tokens)
                and self._bytes([*batch, waiting[0]]) <= working_bytes
            ):
                batch.append(waiting.popleft())
            yield batch

    def _bytes(self, longest_first: Sequence[Query]) -> int:
        memory, places = self._model.memory, sum(len(query.lengths) for query in longest_first)
        logits = places * memory.vocabulary * _BYTES_A_LOGIT
        return memory.reading(len(longest_first), len(longest_first[0].tokens)) + logits

    def _read(self, batch: Sequence[Query]) -> list[Tensor]:
        """Rows are padded on the right, so attention needs no mask. The head gets only the positions asked for."""
        counts, device = [len(query.lengths) for query in batch], self._model.device
        tokens = pad_sequence([torch.tensor(query.tokens) for query in batch], batch_first=True)
        rows = torch.arange(len(batch)).repeat_interleave(torch.tensor(counts))
        positions = torch.from_numpy(np.concatenate([query.lengths for query in batch])) - 1
        with self._head.register_forward_pre_hook(lambda _, inputs: (inputs[0][rows, positions][None],)):
            logits = self._model.module(input_ids=tokens.to(device, torch.int64), use_cache=False).logits[0]
        return [
            log_probs.gather(-1, torch.tensor(query.candidates).to(device, torch.int64)).cpu().double()
            for query, log_probs in zip(batch, logits.float().log_softmax(-1).split(counts), strict=True)
        ]


def frozen_bytes(files: ModelFiles, dtype: torch.dtype) -> int:
    """The host memory that a model takes once it is loaded, from its configuration alone."""
    return group_into_units(frozen_skeleton(files, dtype)).bytes


def _pieces(row: Row) -> Iterator[Query]:
    """The queries for a row. Each asks about some of its trained tokens, so that few logits are held at once."""
    trained = np.flatnonzero(row.trained)
    for start in range(0, len(trained), _TARGETS_A_PIECE):
        targets = trained[start : start + _TARGETS_A_PIECE]
        yield Query(row.tokens[: targets[-1] + 1], targets, row.tokens[targets, None])
