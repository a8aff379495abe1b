"""Streamed replies to one conversation at a time, for trying a model out."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from megatune_engine.checkpoints.loading import load_frozen
from megatune_engine.data.messages import read_tools
from megatune_engine.errors import CapacityError, ConfigError
from megatune_engine.generation.decoder import PaddedDecoder
from megatune_engine.generation.deltas import ChatDelta, DeltaStream
from megatune_engine.generation.inference_memory import context_length
from megatune_engine.generation.inference_model import InferenceModel
from megatune_engine.generation.logprobs import AnswerLogprobs, Vocabulary
from megatune_engine.generation.parsing import ParsedReply
from megatune_engine.generation.renderers import renderer_for
from megatune_engine.generation.requests import DEFAULT_CHAT_TOKENS, Reply, Request
from megatune_engine.generation.responses import ReplyParser
from megatune_engine.generation.responses.excerpts import Excerpt
from megatune_engine.generation.sampling import Sampling
from megatune_engine.generation.scheduler import Scheduler
from megatune_engine.models.hub import locate
from megatune_engine.reports import Reporter
from megatune_engine.spec import ModelSource
from megatune_engine.store.decoding import WeightDecoder
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.seeds import derive_seed
from megatune_engine.system.streams import compute_dtype, open_streams

_ROOM_FOR_TOKENS = 4096  # a conversation of this length always fits beside the weights


class ChatModel:
    """Its weights stay on the device until `close`, or until the process ends."""

    def __init__(self, source: ModelSource, device: str = "auto", report: Reporter = lambda _: None) -> None:
        streams, files = open_streams(device, report), locate(source)
        self._renderer = renderer_for(files)
        self._parser = ReplyParser(self._renderer)
        self._vocabulary = Vocabulary(self._renderer.tokenizer)
        self._context = context_length(files.config)
        skeleton, store = load_frozen(files, compute_dtype(on_gpu=streams.device.type == "cuda"), report)
        self._model = InferenceModel(skeleton, streams.device)
        room = self._model.memory.generating(
            prompts=1, prompt_length=min(self._context, _ROOM_FOR_TOKENS), replies=1, reply_length=0
        )
        placement = self._model.place(least=room, wanted=room)
        self._working_bytes = placement.working_bytes
        self._open = ExitStack()
        self._open.callback(streams.close)
        feed = WeightFeed(store, streams, decoder=WeightDecoder(report))
        self._open.enter_context(self._model.loaded(feed, placement))

    def close(self) -> None:
        self._open.close()

    def reply(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        max_tokens: int | None = None,
        n: int = 1,
        seed: int | None = None,
        stop: Sequence[str] = (),
        **sampling: Any,
    ) -> Iterator[ChatDelta]:
        """One delta for each token of each of `n` choices, so a caller can always give up promptly.

        A delta's text may be empty. `sampling` takes any field of `Sampling` except `stop_token_ids`.
        """
        tools = read_tools(tools)
        prompt = tuple(self._renderer.prompt(messages, tools))
        if len(prompt) >= self._context:
            raise ConfigError(
                f"The messages come to {len(prompt)} tokens, and the model's context holds {self._context}.",
                param="messages",
            )
        limit = min(max_tokens or DEFAULT_CHAT_TOKENS, self._context - len(prompt))
        requests = [Request(prompt, limit, each) for each in _seeds(seed, n)]
        stop_ids = self._renderer.generation_stop_ids
        return self._deltas(requests, Sampling(stop_token_ids=stop_ids, **sampling), tools, stop)

    def _deltas(
        self,
        requests: list[Request],
        sampling: Sampling,
        tools: list[dict[str, Any]] | None,
        stop: Sequence[str],
    ) -> Iterator[ChatDelta]:
        size = self._model.memory.fitting(requests, self._working_bytes)
        scheduler = Scheduler(PaddedDecoder(self._model.module, self._model.device), sampling, size)
        choices = []
        for index, request in enumerate(requests):
            logprobs = None if sampling.top_logprobs is None else AnswerLogprobs(self._vocabulary)
            deltas = DeltaStream(index, len(request.prompt), stop, has_tools=bool(tools), logprobs=logprobs)
            choices.append((request, scheduler.submit(request), deltas))
        try:
            while scheduler.unfinished:
                scheduler.step()
                for request, reply, deltas in choices:
                    if len(reply.tokens) > deltas.sent_tokens:
                        parsed, answer = self._parse(request, reply, tools)
                        delta = deltas.after(reply, parsed, answer)
                        yield delta
                        if delta.finish_reason:
                            scheduler.cancel(reply)  # the scheduler knows no stop strings
        except torch.OutOfMemoryError:
            if size > 1:
                message = f"The GPU's memory cannot hold {size} choices at once. Send a smaller n."
                raise CapacityError(message, param="n") from None
            raise CapacityError(
                "The conversation is too long for the GPU's memory.", param="messages"
            ) from None

    def _parse(
        self, request: Request, reply: Reply, tools: list[dict[str, Any]] | None
    ) -> tuple[ParsedReply, Excerpt]:
        ending = reply.finish_reason if reply.has_ended(request) else None
        return self._parser.parse_and_locate(
            request.prompt, reply.written, ending, tools=tools, calls=bool(tools)
        )


def _seeds(seed: int | None, count: int) -> list[int]:
    """A choice's seed does not depend on how many choices there are."""
    seed = secrets.randbits(63) if seed is None else seed
    return [derive_seed(seed), *(derive_seed(seed, index) for index in range(1, count))]
