"""A judge on one of the operator's OpenAI-compatible servers, which is asked about many replies at once."""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import asdict
from typing import Any

import anyio
from anyio.from_thread import start_blocking_portal

from megatune_engine.data.findings import excerpt
from megatune_engine.generation.parsing import parse_json
from megatune_engine.graders.grades import Failure, Grade, GradingError, token_usage
from megatune_engine.graders.judges.base import (
    Judge,
    JudgeError,
    JudgeMessage,
    JudgePrompt,
    JudgeUnavailableError,
    SamplingParams,
    followed_by,
)
from megatune_engine.graders.judges.questions import Question
from megatune_engine.graders.judges.server import CONCURRENCY, ChatClient, ServerError
from megatune_engine.spec import JudgeServer

_ANSWER_REQUEST = 'Answer with JSON alone, as {{"result": ...}}, where the result is {}.'
_TEST_QUESTION = (JudgeMessage("user", "This is a test of the connection. Any valid answer will do."),)
# How many tries a request gets, and the seconds of each. A whole trial may take two minutes.
_IN_A_JOB, _IN_A_TRIAL = (7, 300), (2, 50)
_PROGRESS_SECONDS = 1.0
# The server's tokenizer is not known, so these are the shapes of the usual families' special tokens.
_MARKER_START = re.compile(
    r"<(?=[|\uff5c][^<>\s]{1,60}>|\w{1,60}\|>|(?:/?s|bos|eos|(?:start|end)_of_\w{1,60})>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_RESULTS)\])"
)


class RemoteJudge(Judge):
    """A server that fails gives that reply an error. Outside a trial, one that also fails a test question raises."""

    def __init__(
        self, name: str, server: JudgeServer, progress: Callable[[int, int], None], *, is_trial: bool
    ) -> None:
        self._name, self._server, self._progress, self._is_trial = name, server, progress, is_trial

    def prepare(self, question: Question, params: SamplingParams) -> None:
        self.grade([_TEST_QUESTION], question, params)

    def grade(
        self, prompts: Sequence[JudgePrompt], question: Question, params: SamplingParams
    ) -> list[Grade]:
        """The requests run on another thread's event loop. Whatever ends this call cancels them."""
        tries, seconds = _IN_A_TRIAL if self._is_trial else _IN_A_JOB
        client = ChatClient(self._name, self._server, tries, seconds)
        batch = _Batch(self._name, client, question, params, is_trial=self._is_trial)
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(client.http):
            futures = [portal.start_task_soon(batch.grade, prompt) for prompt in prompts]
            try:
                waiting = set(futures)
                while waiting:
                    finished, waiting = wait(waiting, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                    for future in finished:
                        future.result()  # raises a JudgeError without waiting for the others
                    self._progress(len(futures) - len(waiting), len(futures))
            finally:
                for future in futures:
                    future.cancel()
        return [future.result() for future in futures]


class _Batch:
    """The requests of one call of `RemoteJudge.grade`. They share a limit on concurrency, and the test question."""

    def __init__(
        self, name: str, client: ChatClient, question: Question, params: SamplingParams, *, is_trial: bool
    ) -> None:
        self._name, self._client, self._question, self._params = name, client, question, params
        self._is_trial = is_trial
        self._concurrency, self._testing = anyio.Semaphore(CONCURRENCY), anyio.Lock()
        self._answered_at = 0.0

    async def grade(self, prompt: JudgePrompt) -> Grade:
        async with self._concurrency:
            try:
                return self._read(await self._ask(prompt))
            except ServerError as error:
                if prompt is _TEST_QUESTION:
                    raise self._fatal(error) from None
                if not self._is_trial:
                    await self._require_working_server()
                return self._failed(str(error), "model_server")

    async def _require_working_server(self) -> None:
        """Raise JudgeError unless the server has answered since this failure, or now answers the test question."""
        failed_at = time.monotonic()
        async with self._testing:
            try:
                if self._answered_at < failed_at:
                    await self._ask(_TEST_QUESTION)
            except ServerError as error:
                raise self._fatal(error) from None

    def _fatal(self, error: ServerError) -> JudgeError:
        kind = JudgeUnavailableError if error.is_transient else JudgeError
        return kind(f"The judge {self._name} {error}", param="grader.model")

    async def _ask(self, prompt: JudgePrompt) -> dict[str, Any]:
        completion = await self._client.complete(_request(prompt, self._question, self._params))
        self._answered_at = time.monotonic()
        return completion

    def _read(self, completion: dict[str, Any]) -> Grade:
        grade = self._grade_choice(completion["choices"][0])
        match completion.get("usage"):
            case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
                return grade.with_usage(token_usage(self._name, read, written))
        return grade

    def _grade_choice(self, choice: dict[str, Any]) -> Grade:
        content, refusal = choice["message"].get("content"), choice["message"].get("refusal")
        if refusal or choice.get("finish_reason") == "content_filter":
            return self._failed(f"refused: {excerpt(refusal or 'content_filter', 200)}", "model_refusal")
        text = content if isinstance(content, str) else ""
        if grade := _grade_text(text, self._question):
            return grade
        if choice.get("finish_reason") == "length":
            advice = "Raise sampling_params.max_completions_tokens."
            return self._failed(f"was cut off before it had answered. {advice}", "model_parse")
        return self._failed(f"answered {excerpt(text, 200)}, which is no label or score.", "model_parse")

    def _failed(self, what: str, failure: Failure) -> Grade:
        return GradingError(f"The judge {self._name} {what}", failure).as_grade()


def _request(prompt: JudgePrompt, question: Question, params: SamplingParams) -> dict[str, Any]:
    """A zero-width space keeps the server from reading a special token in a message."""
    messages = [
        {"role": role, "content": _MARKER_START.sub("\\g<0>\u200b", content)}
        for role, content in followed_by(prompt, _ANSWER_REQUEST.format(question.wanted))
    ]
    schema = {
        "type": "object",
        "properties": {"result": question.schema},
        "required": ["result"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "grade", "strict": True, "schema": schema}}
    given = {name: value for name, value in asdict(params).items() if value is not None}
    return {"messages": messages, "response_format": form, **given}


def _grade_text(text: str, question: Question) -> Grade | None:
    """The whole text must be the answer. One that is picked out of prose could be a quotation from the reply."""
    text = text.rpartition("</think>")[2]  # a server may leave the reasoning in the content
    match parse_json(text):
        case {"result": answer} | str(answer):
            return question.grade_answer(answer)
    return question.grade_answer(text)
