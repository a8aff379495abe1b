"""Replies from the model in training, between steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import numpy as np

from megatune_engine.data.messages import ChatMessage, Tool
from megatune_engine.generation.inference_model import InferenceModel
from megatune_engine.generation.parsing import ParsedReply
from megatune_engine.generation.requests import Reply, Request
from megatune_engine.generation.responses import ReplyParser
from megatune_engine.generation.sampler import Sampler
from megatune_engine.generation.sampling import Sampling
from megatune_engine.planning.job import PreparedJob
from megatune_engine.reports import Message, Reporter, Sample, Samples
from megatune_engine.streaming.engine import Engine

SAMPLE_TOKENS = 128
_SHOWN_PROMPT_TOKENS, _SHOWN_RESULT_CHARS = 1024, 4000


class PolicySampler:
    """With `overlapped`, weights go up while the update is still running: see `Engine.lend_weights`."""

    def __init__(
        self, job: PreparedJob, engine: Engine, report: Reporter, *, overlapped: bool = False
    ) -> None:
        self._job, self._engine, self._overlapped = job, engine, overlapped
        self._sampler = Sampler(InferenceModel(job.skeleton, engine.device), report)
        self.parser = ReplyParser(job.renderer)

    def request(self, prompt: Sequence[int], max_new_tokens: int, seed: int = 0) -> Request:
        room = self._job.hyperparameters.max_seq_len - len(prompt)
        return Request(tuple(prompt), min(max_new_tokens, room), seed)

    @contextmanager
    def replying(
        self,
        requests: Sequence[Request],
        *,
        temperature: float,
        top_p: float = 1.0,
        largest: Request | None = None,
    ) -> Iterator[Callable[[Sequence[Request]], list[Reply]]]:
        """Holds the last step's weights on the GPU, with room for such `requests`. Afterwards the GPU is free."""
        stops = self._job.renderer.generation_stop_ids
        sampling = Sampling(stop_token_ids=stops, temperature=temperature, top_p=top_p)
        with self._engine.lend_weights(overlapped=self._overlapped) as feed:
            placement = self._sampler.placement_for(requests, largest)
            with self._sampler.loaded(feed, placement) as generate:
                yield lambda requests: generate(requests, sampling)

    def parse(self, request: Request, reply: Reply, tools: list[Tool] | None = None) -> ParsedReply:
        return self.parser.parse(request.prompt, reply.written, reply.finish_reason, tools=tools)

    def sample(
        self,
        request: Request,
        reply: ParsedReply,
        reward: float | None = None,
        earlier: Sequence[ChatMessage] = (),
    ) -> Sample:
        tokenizer = self._job.renderer.tokenizer
        prompt = tokenizer.decode(list(request.prompt[-_SHOWN_PROMPT_TOKENS:]), skip_special_tokens=True)
        cut = "… " if len(request.prompt) > _SHOWN_PROMPT_TOKENS else ""
        messages = (*map(_shortened, earlier), reply.as_message()) if earlier else ()
        return Sample(
            cut + prompt.strip(), reply.text, reward, reply.reasoning, tuple(reply.tool_calls), messages
        )


def _shortened(message: ChatMessage) -> ChatMessage:
    if message["role"] != "tool" or len(message["content"]) <= _SHOWN_RESULT_CHARS:
        return message
    return message | {"content": message["content"][:_SHOWN_RESULT_CHARS] + " …"}


def report_sample_replies(job: PreparedJob, engine: Engine, step: int, report: Reporter) -> None:
    """Greedy replies to the first validation prompts, so that any change in them comes from training."""
    rows = (example.rows[0] for example in job.validation or ())
    # Plain text is trained from its second token on, and so has no prompt.
    prompts = (row.tokens[:start].tolist() for row in rows if (start := np.argmax(row.trained)) > 1)
    if not (chosen := list(islice(prompts, job.hyperparameters.eval_samples))):
        return
    try:
        sampler = PolicySampler(job, engine, report)
        requests = [sampler.request(prompt, SAMPLE_TOKENS) for prompt in chosen]
        with sampler.replying(requests, temperature=0) as reply:
            replies = map(sampler.parse, requests, reply(requests))
        report(Samples(step, tuple(map(sampler.sample, requests, replies))))
    except Exception as error:  # a family that trains but cannot generate must not lose its job
        report(Message(f"No sample replies were recorded. {type(error).__name__}: {error}", "warn"))
