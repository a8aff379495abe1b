"""`/v1/chat/completions`"""

import json
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.sse import format_sse_event
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from megatune_api import errors, replies
from megatune_api.dependencies import ServiceDep
from megatune_api.lanes import ChatTurn
from megatune_api.planning import find_model
from megatune_api.schemas.chat import ChatCompletion, ChatMessage, ChatRequest, Choice, Usage
from megatune_core.db.tables import Inference, Json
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
    model = await run_in_threadpool(find_model, service, requester, body.model)
    if model.is_reward_model:
        raise InvalidRequestError(f"{model.name} is a reward model: try it with graders/run.", param="model")
    updates = replies.follow(request, "chat", {model.name: model}, body.engine_arguments())
    if not body.stream:
        return _completion(body, await replies.final(updates))
    # Wait for the first text before sending headers, so that an early failure gets its own HTTP status.
    first = await anext(updates)
    return StreamingResponse(_chunks(body, first, updates), media_type="text/event-stream")


def _completion(body: ChatRequest, reply: Inference) -> ChatCompletion:
    assert reply.result is not None
    message = ChatMessage(content=reply.text, reasoning_content=reply.reasoning or None)
    choice = Choice(message=message, finish_reason=reply.result["finish_reason"])
    if calls := reply.result.get("tool_calls"):
        message.content, message.tool_calls, choice.finish_reason = reply.text or None, calls, "tool_calls"
    prompt, completion = reply.result["prompt_tokens"], reply.result["completion_tokens"]
    usage = Usage(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)
    return ChatCompletion(
        id=reply.id, created=int(reply.created_at), model=body.model, choices=[choice], usage=usage
    )


async def _chunks(
    body: ChatRequest, reply: Inference, updates: AsyncIterator[Inference]
) -> AsyncIterator[bytes]:
    created = int(reply.created_at)
    head = {"id": reply.id, "object": "chat.completion.chunk", "created": created, "model": body.model}

    def chunk(delta: Json, finish_reason: str | None = None) -> bytes:
        return _event({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant", "content": ""})
    sent = {"reasoning_content": "", "content": ""}
    try:
        while True:
            for name, text in {"reasoning_content": reply.reasoning, "content": reply.text}.items():
                if text != sent[name]:
                    yield chunk({name: text.removeprefix(sent[name])})
                    sent[name] = text
            if reply.result:
                break
            reply = await anext(updates)
        await anext(updates, None)  # ends the generator, which deletes the queued request
    except ClientDisconnect:
        return
    except Exception as error:
        yield _event(errors.error_body(errors.as_service_error(error)))
        return
    completion = _completion(body, reply)
    (choice,) = completion.choices
    if calls := choice.message.tool_calls:
        yield chunk({"tool_calls": [{"index": index, **call} for index, call in enumerate(calls)]})
    yield chunk({}, choice.finish_reason)
    if body.stream_options and body.stream_options.include_usage:
        yield _event({**head, "choices": [], "usage": completion.usage.model_dump()})
    yield format_sse_event(data_str="[DONE]")


def _event(data: Json) -> bytes:
    return format_sse_event(data_str=json.dumps(data))
