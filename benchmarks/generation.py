"""The sampler beside transformers' generation, on random weights: `python -m benchmarks.generation`.

`--only tiny` tries it on a CPU. Each time includes sending the weights up, reading the prompts and any setting up,
since training takes the GPU back after each batch.
"""

import argparse
import contextlib
import faulthandler
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedConfig

from benchmarks.record import Figures, Results
from benchmarks.rig import DEVICE, fill_at_random, timed
from megatune_engine.generation.inference_model import InferenceModel, forward_only
from megatune_engine.generation.requests import Reply, Request
from megatune_engine.generation.sampler import Sampler
from megatune_engine.generation.sampling import Sampling
from megatune_engine.generation.scheduler import Scheduler
from megatune_engine.generation.slot_decoder import SlotDecoder
from megatune_engine.models.base_precision import with_packing
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.reports import Message, Report
from megatune_engine.store.host_store import HostStore
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.streams import compute_dtype, open_streams
from testkit.shapes import large_shape, recent_shape, shape

ON_GPU = DEVICE.type == "cuda"
PROMPTS, GROUP, REPLY = (16, 8, 256) if ON_GPU else (2, 2, 16)  # prompts have 64 to 192 tokens
NEVER_STOPS = Sampling(stop_token_ids=())  # so every reply has its full length
TIMEOUT_SECONDS = 90

Generate = Callable[[Sequence[Request]], int]  # which gives the number of tokens that it made


class Bench:
    def __init__(self, config: PreTrainedConfig) -> None:
        skeleton = with_packing(build_skeleton(config, compute_dtype(on_gpu=ON_GPU), frozen=True))
        store = HostStore(skeleton)
        fill_at_random(skeleton, store)
        self.model, self.feed = InferenceModel(skeleton, DEVICE), WeightFeed(store, open_streams(str(DEVICE)))
        self._draw = np.random.default_rng(0).integers
        self._vocabulary = config.vocab_size
        self._prompts = self._draw_prompts(PROMPTS)

    def sampler(self, budget: int | None = None, reply: int = REPLY) -> Figures:
        messages, replies = [], []

        def note(report: Report) -> None:
            if isinstance(report, Message):
                messages.append(report.text)

        def generate(requests: Sequence[Request]) -> int:
            replies[:] = sampler.generate(self.feed, requests, NEVER_STOPS)
            return sum(len(reply.tokens) for reply in replies)

        sampler, requests = Sampler(self.model, note, budget), self.requests(reply)
        figures, placement = measure(generate, requests), sampler.placement_for(requests)
        return figures | {
            "budget_gb": budget and budget / 1e9,
            "streamed_layers": len(placement.streamed_layers),
            "packed_layers": len(placement.packed_layers),
            "experts_on_demand": bool(placement.on_demand(self.feed.store.units)),
            "logprob_gap": self._gap(requests[::GROUP], replies[::GROUP]),
            "messages": messages,
        }

    def ragged(self, *, refills: bool) -> Figures:
        """Four batches' worth of replies, whose lengths are exponential and unknown beforehand."""
        size, prompts = PROMPTS * GROUP, 4 * self._prompts
        limits = np.random.default_rng(0).exponential(REPLY / 2, 4 * size).clip(1, 2 * REPLY).astype(int)
        requests = [Request(prompts[n // GROUP], int(limit), n) for n, limit in enumerate(limits)]
        length = max(request.length for request in requests)

        def generate(requests: Sequence[Request]) -> int:
            decoder = SlotDecoder(self.model.module, DEVICE, slots=size, length=length, graphed=True)
            decoder.refills = refills
            scheduler = Scheduler(decoder, NEVER_STOPS, size)
            replies = [scheduler.submit(request) for request in requests]
            with self.model.loaded(self.feed):
                while scheduler.unfinished:
                    scheduler.step()
            return sum(len(reply.tokens) for reply in replies)

        return measure(generate, requests)

    def transformers_generate(self) -> Figures:
        def generate(requests: Sequence[Request], **options: bool) -> Any:
            width = max(len(request.prompt) for request in requests)
            rows = [(0,) * (width - len(request.prompt)) + request.prompt for request in requests]
            tokens = torch.tensor(rows, device=DEVICE)
            with self.model.loaded(self.feed), forward_only():
                return self.model.module.generate(
                    tokens,
                    attention_mask=(tokens > 0).long(),
                    generation_config=_settings(requests, **options),
                )

        def count(requests: Sequence[Request]) -> int:
            return generate(requests)[:, max(len(request.prompt) for request in requests) :].numel()

        figures = measure(count, self.requests(REPLY))
        # Its own gap, from a run that is not timed, shows how much of the sampler's is rounding.
        requests = self.requests(REPLY)[::GROUP]
        output = generate(requests, output_logits=True, return_dict_in_generate=True)
        tokens = output.sequences[:, -REPLY:]
        log_probs = torch.stack(output.logits, 1).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        replies = list(map(Reply, tokens.tolist(), log_probs.tolist()))
        return figures | {"logprob_gap": self._gap(requests, replies)}

    def continuous_batching(self) -> Figures:
        def generate(requests: Sequence[Request]) -> int:
            prompts = [list(request.prompt) for request in requests]
            pages = ContinuousBatchingConfig(num_blocks=4 * len(prompts), return_logprobs=True)
            with self.model.loaded(self.feed):
                outputs = self.model.module.generate_batch(prompts, _settings(requests), pages)
            return sum(len(output.generated_tokens) for output in outputs.values())

        # It waits on a thread, with no time limit.
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        try:
            return measure(generate, self.requests(REPLY))
        finally:
            faulthandler.cancel_dump_traceback_later()

    def requests(self, reply: int) -> list[Request]:
        return [Request(self._prompts[seed // GROUP], reply, seed) for seed in range(PROMPTS * GROUP)]

    def _draw_prompts(self, count: int) -> list[tuple[int, ...]]:
        return [tuple(self._draw(1, self._vocabulary, self._draw(64, 193)).tolist()) for _ in range(count)]

    def _gap(self, requests: Sequence[Request], replies: Sequence[Reply]) -> float:
        """The mean distance from the log-probabilities of the model's own pass over each whole row."""
        gaps = []
        with self.model.loaded(self.feed), forward_only():
            for request, reply in zip(requests, replies, strict=True):
                row = torch.tensor([*request.prompt, *reply.tokens], device=DEVICE)
                start = len(request.prompt)
                logits = self.model.module(row[None], use_cache=False).logits[0, start - 1 : -1]
                expected = logits.float().log_softmax(-1).gather(-1, row[start:, None])[:, 0]
                gaps.append(expected.cpu() - torch.tensor(reply.log_probs))
        return round(torch.cat(gaps).abs().mean().item(), 4)


def measure(generate: Generate, requests: Sequence[Request]) -> Figures:
    """After a run of four tokens, which pins the weights and builds the kernels."""
    generate([Request(request.prompt, 4, request.seed) for request in requests])
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    tokens, seconds = timed(lambda: generate(requests))
    return {
        "tokens": tokens,
        "seconds": round(seconds, 2),
        "tokens_per_second": round(tokens / seconds),
        "gpu_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1),
    }


def _settings(requests: Sequence[Request], **options: bool) -> GenerationConfig:
    limit = requests[0].max_new_tokens
    return GenerationConfig(
        max_new_tokens=limit, do_sample=True, top_k=0, eos_token_id=-1, pad_token_id=0, **options
    )


_BOTH = {"sampler": Bench.sampler, "generate": Bench.transformers_generate}
_RAGGED = {
    "ragged": functools.partial(Bench.ragged, refills=True),
    "ragged_without_refills": functools.partial(Bench.ragged, refills=False),
}
MODELS: dict[str, tuple[Callable[[], PreTrainedConfig], dict[str, Callable[[Bench], Figures]]]] = {
    "qwen3.5-27b": (lambda: recent_shape("qwen3.5-27b", 16), _BOTH),
    "gpt-oss-120b": (
        lambda: large_shape("gpt-oss-120b", 4, vocab_size=16_384),
        _BOTH
        | {
            "packed": lambda bench: bench.sampler(budget=16 * 10**9),
            "packed_on_demand": lambda bench: bench.sampler(budget=10 * 10**9, reply=REPLY // 4),
        },
    ),
    "gemma3-27b": (lambda: recent_shape("gemma3-27b", 12), _BOTH),
    # transformers' continuous batching comes last, because it is the likeliest to end the process.
    "7b": (
        lambda: shape("7b"),
        _BOTH
        | _RAGGED
        | {
            "streamed": lambda bench: bench.sampler(budget=7 * 10**9, reply=24),
            "continuous_batching": Bench.continuous_batching,
        },
    ),
    "tiny": (lambda: shape("tiny"), _BOTH | _RAGGED),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, help="keeps the other models' figures")
    options = parser.parse_args()
    results = Results("generation" if ON_GPU else "generation-tiny", update=bool(options.only))
    for name in options.only or [name for name in MODELS if name != "tiny"]:
        config, figures = MODELS[name]
        bench = Bench(config())
        with contextlib.closing(bench.feed.streams):
            for figure, run in figures.items():
                results.add(f"{name} {figure}", run(bench))


if __name__ == "__main__":
    main()
