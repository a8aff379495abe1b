"""Continuous batching: when replies end, waiting requests take their places."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatune_engine.generation.decoder import Decoder
from megatune_engine.generation.requests import Reply, Request
from megatune_engine.generation.sampling import Sampling, predictions

# A prefill holds up the running replies for a pass, so new ones start only once this share of the batch is free.
_REFILLED_SHARE = 1 / 8


@dataclass(frozen=True)
class _Sequence:
    request: Request
    reply: Reply
    random: np.random.Generator


class Scheduler:
    """Runs at most `size` requests at once, in the order of their arrival. They may arrive between any two steps."""

    def __init__(self, decoder: Decoder, sampling: Sampling, size: int) -> None:
        self._decoder, self._sampling, self._size = decoder, sampling, size
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []  # in the order of the decoder's rows

    @property
    def unfinished(self) -> int:
        return len(self._waiting) + len(self._running)

    def submit(self, request: Request) -> Reply:
        """Gives an empty reply, which later calls of `step` fill in."""
        self._waiting.append(_Sequence(request, Reply(), np.random.default_rng(request.seed)))
        return self._waiting[-1].reply

    def step(self) -> None:
        """One pass of the model, which either starts some waiting replies or adds a token to all that run."""
        starting = [self._waiting.popleft() for _ in range(self._count_to_start())]
        self._running += starting
        active = starting or self._running
        draws = torch.tensor([each.random.random() for each in active], dtype=torch.float64)
        if starting:
            logits = self._decoder.add([each.request.prompt for each in active])
        else:
            logits = self._decoder.advance([each.reply.tokens[-1] for each in active])
        self._extend([each.reply for each in active], logits, draws.to(logits.device, non_blocking=True))
        self._keep([row for row, each in enumerate(self._running) if not each.reply.has_ended(each.request)])

    def cancel(self, reply: Reply) -> None:
        """Stop a running reply, and free its row."""
        self._keep([row for row, each in enumerate(self._running) if each.reply is not reply])

    def _extend(self, replies: list[Reply], logits: Tensor, draws: Tensor) -> None:
        sampling, penalized = self._sampling, logits
        if sampling.has_penalties:
            penalized = sampling.penalized(logits, [reply.tokens for reply in replies])
        tokens, log_probs = sampling.pick(penalized, draws)
        for reply, token, log_prob in zip(replies, tokens.tolist(), log_probs.tolist(), strict=True):
            reply.tokens.append(token)
            reply.log_probs.append(log_prob)
            reply.stopped = token in sampling.stop_token_ids
        if sampling.top_logprobs is not None:
            found = predictions(logits, tokens, sampling.top_logprobs)
            for reply, prediction in zip(replies, found, strict=True):
                reply.predictions.append(prediction)

    def _count_to_start(self) -> int:
        count = min(len(self._waiting), self._size - len(self._running))
        if not self._running:
            return count
        is_worth_a_pass = count >= min(len(self._waiting), _REFILLED_SHARE * self._size)
        return count if self._decoder.refills and is_worth_a_pass else 0

    def _keep(self, rows: list[int]) -> None:
        if len(rows) < len(self._running):
            self._decoder.keep(rows)
            self._running = [self._running[row] for row in rows]
