"""Rollouts: the model replies, the environment answers its tool calls, and the model goes on."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatune_engine.data.examples import Example, Row
from megatune_engine.data.messages import ChatMessage
from megatune_engine.errors import ConfigError, DataError
from megatune_engine.generation.parsing import ParsedReply, call_spans, parse_tool_calls
from megatune_engine.generation.requests import Reply, Request
from megatune_engine.generation.responses import ReplyParser
from megatune_engine.graders.environment import Session, Sessions, ToolResult, running
from megatune_engine.methods.replies import PolicySampler
from megatune_engine.planning.job import PreparedJob
from megatune_engine.reports import Progress, Reporter
from megatune_engine.system.machine import usable_cores
from megatune_engine.system.seeds import derive_seed


@dataclass(eq=False)
class Rollout:
    item: dict[str, Any]
    opening: Request  # of its first turn
    tokens: list[int]  # the prompt, and then each turn as it was sampled, with the tools' results in between
    is_sampled: list[bool]
    log_probs: list[float] = field(default_factory=list)  # of the sampled tokens
    turns: int = 0
    last: ParsedReply = field(default_factory=lambda: ParsedReply(text=""))
    earlier: list[ChatMessage] = field(default_factory=list)  # between the prompt and the last turn
    results: list[ToolResult] = field(default_factory=list)
    session: Session | None = None

    @property
    def row(self) -> Row:
        return Row(np.array(self.tokens, np.int32), np.array(self.is_sampled))

    @property
    def is_cut(self) -> bool:
        return self.last.finish_reason == "length"

    def extend(self, tokens: Sequence[int], *, sampled: bool) -> None:
        self.tokens += tokens
        self.is_sampled += [sampled] * len(tokens)


class RolloutSampler:
    """All rollouts take their turns together, so that no reply depends on how long a tool took."""

    def __init__(self, job: PreparedJob, policy: PolicySampler, report: Reporter) -> None:
        self._job, self._policy, self._report = job, policy, report
        self._own, self._environment = job.hyperparameters.own, job.spec.environment
        self._tool_results = job.renderer.tool_results()

    def roll_out(self, prompts: Sequence[Example], seed: int) -> list[Rollout]:
        rollouts = [self._begin(prompt, derive_seed(seed, number)) for number, prompt in enumerate(prompts)]
        active, requests = rollouts, [rollout.opening for rollout in rollouts]
        # With tools, a later turn's prompt may grow to fill the whole row, and the GPU must have room for it.
        longest = self._job.hyperparameters.max_seq_len
        largest = Request((0,) * (longest - 1), 1) if self._environment else None
        sampling = {name: self._own[name] for name in ("temperature", "top_p")}
        with (
            running(self._environment) if self._environment else nullcontext() as sessions,
            self._policy.replying(requests, largest=largest, **sampling) as reply,
        ):
            while active:
                for rollout, request, sampled in zip(active, requests, reply(requests), strict=True):
                    self._add_turn(rollout, request, sampled)
                continuing = self._use_tools(active, sessions) if sessions else []
                for ended in set(active).difference(continuing):
                    if ended.session:
                        ended.session.close()
                active, requests = continuing, [self._next_request(rollout) for rollout in continuing]
        return rollouts

    def _begin(self, prompt: Example, seed: int) -> Rollout:
        assert prompt.item is not None
        tokens = prompt.rows[0].tokens.tolist()
        opening = self._policy.request(tokens, self._own["max_new_tokens"], seed)
        return Rollout(prompt.item, opening, tokens, [False] * len(tokens))

    def _next_request(self, rollout: Rollout) -> Request:
        seed = derive_seed(rollout.opening.seed, "turn", rollout.turns)
        return self._policy.request(rollout.tokens, self._own["max_new_tokens"], seed)

    def _add_turn(self, rollout: Rollout, request: Request, reply: Reply) -> None:
        rollout.extend(reply.tokens, sampled=True)
        rollout.log_probs += reply.log_probs
        rollout.turns += 1
        rollout.last = self._policy.parse(request, reply, rollout.item.get("tools"))

    def _use_tools(self, rollouts: Sequence[Rollout], sessions: Sessions) -> list[Rollout]:
        """Returns those that go on. One that calls a tool but has no turn or no room left counts as cut off."""
        calling = [each for each in rollouts if not each.is_cut and self._as_call(each).tool_calls]
        answered = [each for each in calling if each.turns < self._own["max_turns"]]

        def answer(rollout: Rollout) -> list[ToolResult]:
            rollout.session = rollout.session or sessions.start(rollout.item, rollout.opening.seed)
            functions = (call["function"] for call in self._as_call(rollout).tool_calls)
            return [rollout.session.call(each["name"], each["arguments"]) for each in functions]

        continuing = []
        with ThreadPoolExecutor(usable_cores(), "tools") as threads:
            answers = zip(answered, threads.map(answer, answered), strict=True)
            for done, (rollout, results) in enumerate(answers, start=1):
                if self._add_results(rollout, results):
                    continuing.append(rollout)
                self._report(Progress("generating", done, len(answered), "tool results"))
        for rollout in set(calling).difference(continuing):
            rollout.last = dataclasses.replace(rollout.last, finish_reason="length")
        return continuing

    def _add_results(self, rollout: Rollout, results: list[ToolResult]) -> bool:
        """Returns False if they leave no room for a reply, or the template cannot write them."""
        reply = self._as_call(rollout)
        rollout.results += results
        answers = [
            {
                "role": "tool",
                "tool_call_id": call["id"],
                "name": call["function"]["name"],
                "content": result.text,
            }
            for call, result in zip(reply.tool_calls, results, strict=True)
        ]
        named_results = [(each["name"], each["content"]) for each in answers]
        try:
            tokens = self._tool_results.tokens(named_results, rollout.tokens[-1])
            self._job.renderer.check_in_vocabulary(max(tokens, default=0))
        except DataError as error:  # some templates take only one call at a time
            rollout.results[-1] = ToolResult.of_error(str(error))
            return False
        if len(rollout.tokens) + len(tokens) >= self._job.hyperparameters.max_seq_len:
            return False
        rollout.extend(tokens, sampled=False)
        rollout.earlier += [reply.as_message(), *answers]
        return True

    def _as_call(self, rollout: Rollout) -> ParsedReply:
        """The last turn, with ids that no earlier call has. A model with no form for calls writes them as text."""
        reply, text = rollout.last, rollout.last.text
        calls = reply.tool_calls
        if not self._job.renderer.shows_calls:
            calls = parse_tool_calls(text)
            for start, end in reversed(call_spans(text)):
                text = (text[:start] + text[end:]).rstrip()
        numbered = [call | {"id": f"call_{at}"} for at, call in enumerate(calls, len(rollout.results))]
        return dataclasses.replace(reply, text=text, tool_calls=numbered)


def check_tools_usable(job: PreparedJob, parser: ReplyParser) -> None:
    try:
        job.renderer.tool_results().check()
        if "calls" in parser.unreadable:
            raise DataError("this model's tool calls cannot be read back as its chat template writes them")
    except DataError as error:
        raise ConfigError(
            f"{job.files.name} cannot use an environment: {error}. Give the job a chat_template that has tools.",
            param="environment",
        ) from None
