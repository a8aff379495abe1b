"""One streamed reply at a time, for trying a model out."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from megatune_engine.checkpoints.loading import load_frozen
from megatune_engine.data.messages import read_tools
from megatune_engine.errors import CapacityError, ConfigError
from megatune_engine.generation.decoder import PaddedDecoder
from megatune_engine.generation.deltas import ChatDelta, Deltas
from megatune_engine.generation.inference_memory import context_length
from megatune_engine.generation.inference_model import InferenceModel
from megatune_engine.generation.renderers import renderer_for
from megatune_engine.generation.requests import Request
from megatune_engine.generation.responses import ReplyParser
from megatune_engine.generation.sampling import Sampling
from megatune_engine.generation.scheduler import Scheduler
from megatune_engine.models.hub import locate
from megatune_engine.reports import Reporter
from megatune_engine.spec import ModelSource
from megatune_engine.store.decoding import WeightDecoder
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.seeds import derive_seed
from megatune_engine.system.streams import compute_dtype, open_streams

DEFAULT_MAX_TOKENS = 2048
_ROOM_FOR_TOKENS = 4096  # a conversation of this length always fits beside the weights


class ChatModel:
    """Holds its share of the device until `close`, or until the process ends."""

    def __init__(self, source: ModelSource, device: str = "auto", report: Reporter = lambda _: None) -> None:
        streams, files = open_streams(device, report), locate(source)
        self._renderer = renderer_for(files)
        self._parser = ReplyParser(self._renderer)
        self._context = context_length(files.config)
        skeleton, store = load_frozen(files, compute_dtype(on_gpu=streams.device.type == "cuda"), report)
        self._model = InferenceModel(skeleton, streams.device)
        room = self._model.memory.generating(
            prompts=1, prompt_length=min(self._context, _ROOM_FOR_TOKENS), replies=1, reply_length=0
        )
        placement = self._model.place(least=room, wanted=room)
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
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Sequence[str] = (),
    ) -> Iterator[ChatDelta]:
        """One delta a token, so a caller can always give up promptly. A delta's text may be empty."""
        tools = read_tools(tools)
        prompt = tuple(self._renderer.prompt(messages, tools))
        if len(prompt) >= self._context:
            raise ConfigError(
                f"The messages come to {len(prompt)} tokens, and the model's context holds {self._context}.",
                param="messages",
            )
        limit = min(max_tokens or DEFAULT_MAX_TOKENS, self._context - len(prompt))
        request = Request(prompt, limit, secrets.randbits(63) if seed is None else derive_seed(seed))
        stops = self._renderer.generation_stop_ids
        sampling = Sampling(stop_token_ids=stops, temperature=temperature, top_p=top_p)
        return self._deltas(request, sampling, tools, Deltas(len(prompt), stop, has_tools=bool(tools)))

    def _deltas(
        self, request: Request, sampling: Sampling, tools: list[dict[str, Any]] | None, deltas: Deltas
    ) -> Iterator[ChatDelta]:
        scheduler = Scheduler(PaddedDecoder(self._model.module, self._model.device), sampling, size=1)
        reply = scheduler.submit(request)
        try:
            while scheduler.unfinished:
                scheduler.step()
                ending = None if scheduler.unfinished else reply.finish_reason
                parsed = self._parser.parse(
                    request.prompt, reply.written, ending, tools=tools, calls=bool(tools)
                )
                yield (delta := deltas.after(parsed, len(reply.tokens)))
                if delta.finish_reason:
                    return
        except torch.OutOfMemoryError:
            raise CapacityError(
                "The conversation is too long for the GPU's memory.", param="messages"
            ) from None
