"""A model in host memory, which borrows the GPU to write replies or to measure a loss."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from megatune_engine.checkpoints.loading import load_frozen
from megatune_engine.data.examples import Row
from megatune_engine.generation.inference_model import InferenceModel, forward_only
from megatune_engine.generation.requests import Reply, Request
from megatune_engine.generation.sampler import Sampler
from megatune_engine.generation.sampling import Sampling
from megatune_engine.models.hub import ModelFiles
from megatune_engine.reports import Progress, Reporter
from megatune_engine.store.decoding import WeightDecoder
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.streams import Streams, compute_dtype

_TARGETS_A_PIECE = 2048  # whose logits are held at once
_BYTES_A_LOGIT = 12  # the head's output, any cap on it, and two copies in fp32


@dataclass(frozen=True)
class _Piece:
    """Some of a row's trained tokens, with all that comes before them."""

    row: int
    tokens: NDArray[np.int32]
    targets: NDArray[np.intp]  # positions in `tokens`


class LoadedModel:
    def __init__(self, files: ModelFiles, streams: Streams, report: Reporter) -> None:
        skeleton, store = load_frozen(files, compute_dtype(on_gpu=streams.device.type == "cuda"), report)
        self._model = InferenceModel(skeleton, streams.device)
        self._head = self._model.module.get_submodule(skeleton.head_path)
        self._feed = WeightFeed(store, streams, decoder=WeightDecoder(report))
        self._sampler, self._report = Sampler(self._model, report), report

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        return self._sampler.generate(self._feed, requests, sampling) if requests else []

    def summed_losses(self, rows: Sequence[Row]) -> list[float]:
        """Each row's cross-entropy, summed over its trained tokens."""
        totals = [0.0] * len(rows)
        if not (pieces := sorted(_pieces(rows), key=lambda piece: -len(piece.tokens))):
            return totals
        least = max(self._bytes([piece]) for piece in pieces)
        placement, done = self._model.place(least=least, wanted=self._bytes(pieces)), 0
        with self._model.loaded(self._feed, placement), forward_only():
            for batch in self._batches(pieces, placement.working_bytes):
                for piece, loss in zip(batch, self._losses(batch), strict=True):
                    totals[piece.row] += loss
                done += len(batch)
                self._report(Progress("validating", done, len(pieces), "rows"))
        return totals

    def _batches(self, longest_first: Sequence[_Piece], working_bytes: int) -> Iterator[list[_Piece]]:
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

    def _bytes(self, longest_first: Sequence[_Piece]) -> int:
        memory, targets = self._model.memory, sum(len(piece.targets) for piece in longest_first)
        logits = targets * memory.vocabulary * _BYTES_A_LOGIT
        return memory.reading(len(longest_first), len(longest_first[0].tokens)) + logits

    def _losses(self, batch: Sequence[_Piece]) -> list[float]:
        """Padding comes after a row's tokens, where none of them sees it. The head gets only what is scored."""
        counts = [len(piece.targets) for piece in batch]
        tokens = pad_sequence([torch.tensor(piece.tokens) for piece in batch], batch_first=True)
        tokens = tokens.to(self._model.device, torch.int64)
        rows = torch.arange(len(batch)).repeat_interleave(torch.tensor(counts))
        positions = torch.from_numpy(np.concatenate([piece.targets for piece in batch]))
        with self._head.register_forward_pre_hook(lambda _, inputs: (inputs[0][rows, positions - 1][None],)):
            logits = self._model.module(input_ids=tokens, use_cache=False).logits[0]
        losses = F.cross_entropy(logits.float(), tokens[rows, positions], reduction="none")
        return [each.sum().item() for each in losses.cpu().double().split(counts)]


def _pieces(rows: Sequence[Row]) -> Iterator[_Piece]:
    for number, row in enumerate(rows):
        trained = np.flatnonzero(row.trained)
        for start in range(0, len(trained), _TARGETS_A_PIECE):
            targets = trained[start : start + _TARGETS_A_PIECE]
            yield _Piece(number, row.tokens[: targets[-1] + 1], targets)
