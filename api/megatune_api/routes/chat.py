"""`/v1/chat/completions`"""

import json
from collections.abc import AsyncIterator, Iterator, Sequence

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.sse import format_sse_event
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from megatune_api import errors, replies
from megatune_api.dependencies import ServiceDep
from megatune_api.lanes import ChatTurn
from megatune_api.planning import find_model
from megatune_api.replies import Update
from megatune_api.schemas.chat import (
    ChatCompletion,
    ChatMessage,
    ChatRequest,
    Choice,
    FinishReason,
    Logprobs,
    Usage,
)
from megatune_core.db.columns import storable
from megatune_core.db.tables import Json
from megatune_core.errors import InvalidRequestError

router = APIRouter(tags=["Models"])


@router.post(
    "/v1/chat/completions",
    response_model=ChatCompletion,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def create_chat_completion(
    request: Request, service: ServiceDep, requester: ChatTurn, body: ChatRequest
) -> ChatCompletion | Response:
    """Try a model on a worker that is not training."""
    body.check_logprobs()
    model = await run_in_threadpool(find_model, service, requester, body.model)
    if model.is_reward_model:
        raise InvalidRequestError(f"{model.name} is a reward model: try it with graders/run.", param="model")
    updates = replies.follow(request, "chat", {model.name: model}, body.engine_arguments())
    if not body.stream:
        return await _completion(body, updates)
    # Wait for the first token before sending headers, so that an early failure gets its own HTTP status.
    first = await anext(updates)
    return StreamingResponse(_chunks(body, first, updates), media_type="text/event-stream")


async def _completion(body: ChatRequest, updates: AsyncIterator[Update]) -> ChatCompletion:
    deltas: list[list[Json]] = [[] for _ in range(body.choice_count)]
    async for update in updates:
        if update.delta:
            deltas[update.delta["index"]].append(update.delta)
    choices = [_choice(body, own) for own in deltas]
    return ChatCompletion(
        id=update.id, created=int(update.created_at), model=body.model, choices=choices, usage=_usage(update)
    )


def _choice(body: ChatRequest, deltas: list[Json]) -> Choice:
    text = "".join(delta["text"] for delta in deltas)
    reasoning = "".join(delta["reasoning"] for delta in deltas)
    calls, finish_reason = _ending(body, deltas[-1])
    message = ChatMessage(
        content=None if calls and not text else text, reasoning_content=reasoning, tool_calls=calls or None
    )
    entries = [entry for delta in deltas for entry in delta["logprobs"]]
    logprobs = Logprobs(content=entries) if body.logprobs else None
    return Choice(index=deltas[-1]["index"], message=message, logprobs=logprobs, finish_reason=finish_reason)


def _ending(body: ChatRequest, last_delta: Json) -> tuple[list[Json], FinishReason]:
    calls = storable(last_delta["tool_calls"])  # a model can write half a surrogate pair as a JSON escape
    if not calls:
        return [], last_delta["finish_reason"]
    return calls[:1] if body.parallel_tool_calls is False else calls, "tool_calls"


def _usage(last: Update) -> Usage:
    assert last.result is not None
    prompt, completion = last.result["prompt_tokens"], last.result["completion_tokens"]
    return Usage(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)


async def _chunks(body: ChatRequest, update: Update, updates: AsyncIterator[Update]) -> AsyncIterator[bytes]:
    created = int(update.created_at)
    head = {"id": update.id, "object": "chat.completion.chunk", "created": created, "model": body.model}

    def chunk(
        index: int, delta: Json, logprobs: Sequence[Json] = (), finish_reason: FinishReason | None = None
    ) -> bytes:
        choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
        if body.logprobs:
            choice["logprobs"] = {"content": logprobs, "refusal": None}
        return _event({**head, "choices": [choice]})

    def chunks_of(delta: Json) -> Iterator[bytes]:
        index = delta["index"]
        if delta["reasoning"]:
            yield chunk(index, {"reasoning_content": delta["reasoning"]})
        if delta["text"]:
            yield chunk(index, {"content": delta["text"]}, delta["logprobs"])
        if delta["finish_reason"]:
            calls, finish_reason = _ending(body, delta)
            if calls:
                yield chunk(index, {"tool_calls": [{"index": n, **call} for n, call in enumerate(calls)]})
            yield chunk(index, {}, finish_reason=finish_reason)

    # The SDK's stream helper needs the choices to appear in order.
    for index in range(body.choice_count):
        yield chunk(index, {"role": "assistant", "content": ""})
    try:
        while update.delta:
            for each in chunks_of(update.delta):
                yield each
            update = await anext(updates)
        await anext(updates, None)  # ends the generator, which deletes the queued request
    except ClientDisconnect:
        return
    except Exception as error:
        yield _event(errors.error_body(errors.as_service_error(error)))
        return
    if body.stream_options and body.stream_options.include_usage:
        yield _event({**head, "choices": [], "usage": _usage(update).model_dump()})
    yield format_sse_event(data_str="[DONE]")


def _event(data: Json) -> bytes:
    return format_sse_event(data_str=json.dumps(data))
