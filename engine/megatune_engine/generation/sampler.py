"""Replies to many prompts, as many at once as memory allows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from megatune_engine.errors import CapacityError
from megatune_engine.generation.budget import SteadyBudget
from megatune_engine.generation.decoder import Decoder, PaddedDecoder
from megatune_engine.generation.inference_model import InferenceModel
from megatune_engine.generation.placement import Placement
from megatune_engine.generation.requests import Reply, Request
from megatune_engine.generation.sampling import Sampling
from megatune_engine.generation.scheduler import Scheduler
from megatune_engine.generation.slot_check import why_not_in_slots
from megatune_engine.generation.slot_decoder import SlotDecoder
from megatune_engine.reports import Message, Progress, Reporter
from megatune_engine.streaming.weight_feed import WeightFeed

Generate = Callable[[Sequence[Request], Sampling], list[Reply]]


class Sampler:
    """`budget` is the device memory that it may take, in bytes. By default, that is what the GPU has free."""

    def __init__(self, model: InferenceModel, report: Reporter, budget: int | None = None) -> None:
        self._model, self._report, self._budget = model, report, budget
        self._steady_budget = SteadyBudget(model.device)
        self._slots_passed: dict[
            bool, bool
        ] = {}  # the result of the slot check, by whether it used a CUDA graph
        self._said: set[str] = set()

    def generate(self, feed: WeightFeed, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        """The device must be free, and is free again afterwards."""
        with self.loaded(feed, self.placement_for(requests)) as generate:
            return generate(requests, sampling)

    @contextmanager
    def loaded(self, feed: WeightFeed, placement: Placement) -> Iterator[Generate]:
        """For several rounds of requests, between which the weights stay on the device."""
        if count := len(placement.streamed_layers):
            self._say_once(f"Generation streams {count} layers, which do not fit on the GPU.")
        with self._model.loaded(feed, placement):
            yield partial(self._generate, placement)

    def placement_for(self, requests: Sequence[Request], largest: Request | None = None) -> Placement:
        """With room for as many of `requests` at once as is worthwhile, and for `largest` alone."""
        each_alone = [*requests, largest] if largest else requests
        least = max(self._model.memory.answering([request]) for request in each_alone)
        wanted = self._model.memory.answering(requests)
        budget = self._steady_budget.bytes() if self._budget is None else self._budget
        return self._model.place(least=least, wanted=wanted, budget=budget, replies=len(requests))

    def _generate(self, placement: Placement, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        waiting = sorted(range(len(requests)), key=lambda index: -requests[index].length)
        replies: dict[int, Reply] = {}
        max_size = len(requests)  # of a batch. It is halved when memory runs out

        def report_progress(finished: int) -> None:
            self._report(Progress("generating", len(replies) + finished, len(requests), "replies"))

        while waiting:
            queue = [requests[index] for index in waiting]
            size = self._model.memory.fitting(queue[:max_size], placement.working_bytes)
            # Every slot is as long as the longest request. Those of half its length or less, unless they fit at once,
            # are left to a later run, which has more and smaller slots.
            count = max(size, sum(2 * request.length > queue[0].length for request in queue))
            try:
                found = self._run(queue[:count], size, sampling, placement, report_progress)
                replies |= zip(waiting[:count], found, strict=True)
                del waiting[:count]
            except torch.OutOfMemoryError:
                if size == 1:
                    raise CapacityError(
                        "The GPU has no room for one reply. Use shorter prompts or replies."
                    ) from None
                max_size = size // 2
                self._say_once(f"Generation ran out of GPU memory, and goes on in batches of {max_size}.")
        return [replies[index] for index in range(len(requests))]

    def _run(
        self,
        requests: Sequence[Request],
        size: int,
        sampling: Sampling,
        placement: Placement,
        report_progress: Callable[[int], None],
    ) -> list[Reply]:
        module, device = self._model.module, self._model.device
        graphed = device.type == "cuda" and self._model.can_replay(placement)
        decoder: Decoder = PaddedDecoder(module, device)
        if self._uses_slots(graphed):
            decoder = SlotDecoder(module, device, slots=size, length=requests[0].length, graphed=graphed)
        scheduler = Scheduler(decoder, sampling, size)
        replies = [scheduler.submit(request) for request in requests]
        while scheduler.unfinished:
            scheduler.step()
            report_progress(len(requests) - scheduler.unfinished)
        if isinstance(decoder, SlotDecoder) and decoder.waits_on_host:
            self._say_once("This model waits on the host while it decodes, so generation uses no CUDA graph.")
        return replies

    def _uses_slots(self, graphed: bool) -> bool:
        if graphed not in self._slots_passed:
            reason = why_not_in_slots(self._model.module, self._model.device, graphed=graphed)
            self._slots_passed[graphed] = reason is None
            if reason:
                self._say_once(f"This model generates in padded batches, and so more slowly: {reason}.")
        return self._slots_passed[graphed]

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._report(Message(text))
