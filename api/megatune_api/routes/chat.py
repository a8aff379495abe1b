"""`/v1/chat/completions`"""

import json
from collections.abc import AsyncIterator, Iterable, Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.sse import format_sse_event
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from megatune_api import errors, replies
from megatune_api.dependencies import ServiceDep
from megatune_api.lanes import ChatTurn
from megatune_api.model_lookup import find_model
from megatune_api.replies import Update
from megatune_api.schemas.chat import ChatCompletion, ChatMessage, ChatRequest, Choice, FinishReason, Usage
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
) -> Response:
    """Try a model on a worker that is not training."""
    body.check_logprobs()
    model = await run_in_threadpool(find_model, service, requester, body.model)
    if model.is_reward_model:
        raise InvalidRequestError(f"{model.name} is a reward model: try it with graders/run.", param="model")
    updates = replies.follow(request, "chat", {model.name: model}, body.engine_arguments())
    if not body.stream:
        return Response(await _completion(body, updates), media_type="application/json")
    # Wait for the first token before sending headers, so that an early failure gets its own HTTP status.
    first = await anext(updates)
    return StreamingResponse(_chunks(body, first, updates), media_type="text/event-stream")


async def _completion(body: ChatRequest, updates: AsyncIterator[Update]) -> str:
    deltas: list[list[Json]] = [[] for _ in range(body.choice_count)]
    async for update in updates:
        if update.delta:
            deltas[update.delta["index"]].append(update.delta)
    completion = ChatCompletion(
        id=update.id, created=int(update.created_at), model=body.model, choices=[], usage=_usage(update)
    )
    choices = _json_array(_choice(body, of_choice) for of_choice in deltas)
    return _json_object(completion.model_dump(), choices=choices)


def _choice(body: ChatRequest, deltas: list[Json]) -> str:
    text = "".join(delta["text"] for delta in deltas)
    reasoning = "".join(delta["reasoning"] for delta in deltas)
    calls, finish_reason = _ending(body, deltas[-1])
    message = ChatMessage(
        content=None if calls and not text else text, reasoning_content=reasoning, tool_calls=calls or None
    )
    choice = Choice(index=deltas[-1]["index"], message=message, finish_reason=finish_reason)
    if not body.logprobs:
        return choice.model_dump_json()
    return _with_logprobs(choice.model_dump(), (entry for delta in deltas for entry in delta["logprobs"]))


def _ending(body: ChatRequest, last_delta: Json) -> tuple[list[Json], FinishReason]:
    if not (calls := last_delta["tool_calls"]):
        return [], last_delta["finish_reason"]
    kept = calls[:1] if body.parallel_tool_calls is False else calls
    return kept, "tool_calls"


def _usage(last: Update) -> Usage:
    assert last.result is not None
    prompt, completion = last.result["prompt_tokens"], last.result["completion_tokens"]
    return Usage(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)


async def _chunks(body: ChatRequest, update: Update, updates: AsyncIterator[Update]) -> AsyncIterator[bytes]:
    created = int(update.created_at)
    head = {"id": update.id, "object": "chat.completion.chunk", "created": created, "model": body.model}

    def chunk(
        index: int, delta: Json, logprobs: Iterable[str] = (), finish_reason: FinishReason | None = None
    ) -> bytes:
        choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
        encoded = _with_logprobs(choice, logprobs) if body.logprobs else json.dumps(choice)
        return _event(head, choices=_json_array([encoded]))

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


def _event(data: Json, **encoded: str) -> bytes:
    return format_sse_event(data_str=_json_object(data, **encoded))


def _with_logprobs(choice: Json, entries: Iterable[str]) -> str:
    """Each entry arrives as JSON text and is copied as it is: parsing up to a million of them would stall the API."""
    return _json_object(choice, logprobs=_json_object({"refusal": None}, content=_json_array(entries)))


def _json_object(fields: Json, **encoded: str) -> str:
    """The values in `encoded` are JSON already."""
    members = {name: json.dumps(value) for name, value in fields.items()} | encoded
    return "{" + ",".join(f'"{name}":{value}' for name, value in members.items()) + "}"


def _json_array(encoded: Iterable[str]) -> str:
    return f"[{','.join(encoded)}]"
