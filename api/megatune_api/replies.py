"""Hands a chat or a grader trial to a worker, and follows its reply."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import anyio
import anyio.lowlevel
from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from megatune_core.db.tables import Json
from megatune_core.errors import ServiceError
from megatune_core.jobs.scheduling import inferences
from megatune_core.models.lookup import ModelRef
from megatune_core.service import Service

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Update:
    """One piece of a reply or, last of all, its result."""

    id: str
    created_at: float
    delta: Json | None = None
    result: Json | None = None


async def follow(
    request: Request, kind: str, models: dict[str, ModelRef], arguments: Json
) -> AsyncIterator[Update]:
    """Queues the request, and yields its reply as it comes."""
    service: Service = request.app.state.service
    project = request.state.caller.project
    inference_id = await run_in_threadpool(inferences.submit, service, project, kind, models, arguments)
    renewed_at = time.monotonic()

    async def renew_when_due() -> None:
        nonlocal renewed_at
        if time.monotonic() - renewed_at > inferences.TTL_SECONDS / 3:
            await run_in_threadpool(inferences.renew, service.db, inference_id)
            renewed_at = time.monotonic()

    try:
        while not await request.is_disconnected():
            reply, deltas = await run_in_threadpool(inferences.collect, service.db, inference_id)
            if reply.error:
                raise ServiceError(**reply.error)
            for delta in deltas:
                yield Update(reply.id, reply.created_at, delta=delta)
                await renew_when_due()  # a slow client may take long over one batch
                await anyio.lowlevel.checkpoint()  # and a fast one must not keep other requests waiting
            if reply.result:
                yield Update(reply.id, reply.created_at, result=reply.result)
                return
            await renew_when_due()
            await anyio.sleep(_POLL_SECONDS)
        raise ClientDisconnect
    finally:
        with anyio.CancelScope(shield=True):
            await run_in_threadpool(inferences.remove, service.db, inference_id)


async def final(updates: AsyncIterator[Update]) -> Update:
    """The last update, which has the result."""
    async for update in updates:
        last = update
    return last
