"""Replies to many prompts at once, in as few batches as memory allows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from megatune_engine.errors import CapacityError
from megatune_engine.generation.decoder import Decoder, GraphedDecoder
from megatune_engine.generation.inference_model import InferenceModel
from megatune_engine.generation.parsing import FinishReason
from megatune_engine.generation.placement import Placement
from megatune_engine.generation.sampling import Sampling
from megatune_engine.reports import Message, Progress, Reporter
from megatune_engine.streaming.weight_feed import WeightFeed


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    max_new_tokens: int
    seed: int = 0  # equal requests get equal replies, whatever is batched with them


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False  # by a stop token, and not by the limit

    @property
    def written(self) -> list[int]:
        """The tokens before the stop token."""
        return self.tokens[:-1] if self.stopped else self.tokens

    @property
    def finish_reason(self) -> FinishReason:
        """Once it has ended."""
        return "stop" if self.stopped else "length"


class Sampler:
    """`budget` caps the device memory that it takes."""

    def __init__(self, model: InferenceModel, report: Reporter, budget: int | None = None) -> None:
        self._model, self._report, self._budget = model, report, budget
        self._said: set[str] = set()

    def generate(self, feed: WeightFeed, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        """The device must be free, and is free again afterwards."""
        placement = self.placement_for(requests)
        if count := len(placement.streamed_layers):
            self._say_once(f"Generation streams {count} layers, which do not fit on the GPU.")
        waiting = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt))
        replies: dict[int, Reply] = {}
        largest = len(requests)
        with self._model.loaded(feed, placement):
            while waiting:
                size = self._fitting(
                    [requests[index] for index in waiting[:largest]], placement.working_bytes
                )
                batch = {index: requests[index] for index in waiting[:size]}
                try:
                    replies |= self._run(batch, sampling, placement, len(replies), len(requests))
                    del waiting[:size]
                except torch.OutOfMemoryError:
                    if size == 1:
                        raise CapacityError(
                            "The GPU has no room for one reply. Use shorter prompts or replies."
                        ) from None
                    largest = size // 2
                    self._say_once(f"Generation ran out of GPU memory, and goes on in batches of {largest}.")
        return [replies[index] for index in range(len(requests))]

    def placement_for(self, requests: Sequence[Request]) -> Placement:
        least = max(self._bytes([request]) for request in requests)
        wanted = self._bytes(requests)
        return self._model.place(least=least, wanted=wanted, budget=self._budget)

    def _run(
        self, batch: dict[int, Request], sampling: Sampling, placement: Placement, done: int, total: int
    ) -> dict[int, Reply]:
        requests = list(batch.values())
        replies = [Reply() for _ in requests]
        module, device = self._model.module, self._model.device
        decoder = Decoder(module, device)
        if device.type == "cuda" and not placement.fed_layers and GraphedDecoder.suits(module):
            decoder = GraphedDecoder(module, device, sum(_longest(requests)))
        for running in decode(decoder, requests, replies, sampling):
            self._report(Progress("generating", done + len(requests) - running, total, "replies"))
        if isinstance(decoder, GraphedDecoder) and decoder.waits_on_host:
            self._say_once("This model waits on the host while it decodes, so generation uses no CUDA graph.")
        return dict(zip(batch, replies, strict=True))

    def _fitting(self, requests: Sequence[Request], working_bytes: int) -> int:
        """How many of the first requests to run together, so that batches come out even."""
        batches = 1
        while (size := -(-len(requests) // batches)) > 1 and self._bytes(requests[:size]) > working_bytes:
            batches += 1
        return size

    def _bytes(self, requests: Sequence[Request]) -> int:
        prompt_length, reply_length = _longest(requests)
        prompts = len({request.prompt for request in requests})
        return self._model.memory.generating(
            prompts=prompts, prompt_length=prompt_length, replies=len(requests), reply_length=reply_length
        )

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._report(Message(text))


def decode(
    decoder: Decoder, requests: Sequence[Request], replies: Sequence[Reply], sampling: Sampling
) -> Iterator[int]:
    """Fill `replies` a token at a time. After each token, yields how many are still running."""
    logits = decoder.start([request.prompt for request in requests])
    _, steps = _longest(requests)
    streams = (np.random.default_rng(request.seed) for request in requests)
    draws = torch.from_numpy(np.stack([stream.random(steps) for stream in streams])).to(logits.device)
    rows = list(zip(requests, replies, strict=True))
    for step in range(steps):
        tokens, log_probs = sampling.pick(logits, draws[:, step])
        for (_, reply), token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
            if not reply.stopped:
                reply.tokens.append(token)
                reply.log_probs.append(log_prob)
                reply.stopped = token in sampling.stop_token_ids
        at_limit = [request.max_new_tokens == step + 1 for request, _ in rows]
        running = [row for row, (_, reply) in enumerate(rows) if not (reply.stopped or at_limit[row])]
        yield len(running)
        if not running:
            return
        # A stopped row may idle in the batch. One at its limit may not: it could outgrow the model's context.
        if any(at_limit) or len(running) <= decoder.worth_shrinking_at * len(rows):
            kept = torch.tensor(running, device=tokens.device)
            decoder.keep(kept)
            rows, tokens, draws = [rows[row] for row in running], tokens[kept], draws[kept]
        logits = decoder.advance(tokens)


def _longest(requests: Sequence[Request]) -> tuple[int, int]:
    return max(len(r.prompt) for r in requests), max(r.max_new_tokens for r in requests)
