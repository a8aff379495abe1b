"""Requests that cost much take turns, so that one project's cannot hold up another's.

Each kind of request has a lane: a limit on how many run at once, for one project and for all. A request that waits for
its turn takes no thread, and is dropped as soon as its client disconnects.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated

import anyio
from fastapi import Depends, Request
from starlette.requests import ClientDisconnect

from megatune_core.errors import TooManyRequestsError, UnavailableError
from megatune_core.processes.forks import Requester


@dataclass(frozen=True)
class Lane:
    what: str  # a plural noun, for the error message
    per_project: int
    in_all: int
    most_waiting: int = 256  # of one project
    outlives_client: bool = False  # the request goes on after its client has disconnected

    async def __call__(self, request: Request) -> AsyncIterator[Requester]:
        """Makes a lane usable as a FastAPI dependency."""
        async with self.turn(request) as requester:
            yield requester

    @asynccontextmanager
    async def turn(self, request: Request) -> AsyncIterator[Requester]:
        """Wait for a slot, and hold it. Read the request's body first: listening for a disconnect discards it."""
        project, state = request.state.caller.project, request.app.state
        gone, waiting = threading.Event(), anyio.CancelScope()

        def watch() -> None:
            if gone.is_set():
                raise ClientDisconnect
            if state.closing.is_set():
                raise UnavailableError("The service is shutting down. Try again.")

        async def listen() -> None:
            with suppress(Exception):
                while (await request.receive())["type"] != "http.disconnect":
                    pass
            gone.set()
            waiting.cancel()

        async with AsyncExitStack() as held:
            if not self.outlives_client:
                held.callback(asyncio.create_task(listen()).cancel)
            with waiting:
                await held.enter_async_context(state.slots[self].taken_by(project))
            watch()
            yield Requester(project, watch)


class Slots:
    """One lane's semaphores. A request takes its project's first, so a project cannot fill the shared queue."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._shared = anyio.Semaphore(lane.in_all, fast_acquire=True)
        self._own: dict[str, anyio.Semaphore] = {}
        self._present: Counter[str] = Counter()

    @asynccontextmanager
    async def taken_by(self, project: str) -> AsyncIterator[None]:
        lane = self._lane
        if self._present[project] >= (most := lane.per_project + lane.most_waiting):
            raise TooManyRequestsError(
                f"This project has {most} {lane.what} open, which is the limit. Wait for some to end."
            )
        own = self._own.setdefault(project, anyio.Semaphore(lane.per_project, fast_acquire=True))
        self._present[project] += 1
        try:
            async with own, self._shared:
                yield
        finally:
            self._present[project] -= 1


PREVIEWS = Lane("previews", 1, 3)
GRADERS = Lane("grader trials", 2, 8)
JOBS = Lane("requests for a job", 2, 8)
FILES = Lane("uploads", 2, 8)
FIELDS = Lane("requests for fields", 2, 8)
COMPLETIONS = Lane("uploads to complete", 2, 8, outlives_client=True)  # a client retries a timeout
LISTS = Lane("lists", 2, 8)
BODIES = Lane("large requests", 1, 2)
CHATS = Lane("chats", 4, 32)
WEBHOOK_TESTS = Lane("webhook tests", 2, 32)
STREAMS = Lane("event streams", 256, 4096, most_waiting=0)

ALL = (PREVIEWS, GRADERS, JOBS, FILES, FIELDS, COMPLETIONS, LISTS, BODIES, CHATS, WEBHOOK_TESTS, STREAMS)
MOST_THREADS = sum(lane.in_all for lane in ALL if lane is not STREAMS)

# These turns end when the route's function returns, so a client that reads its reply slowly holds no slot.
PreviewTurn = Annotated[Requester, Depends(PREVIEWS, scope="function")]
GraderTurn = Annotated[Requester, Depends(GRADERS, scope="function")]
JobTurn = Annotated[Requester, Depends(JOBS, scope="function")]
FileTurn = Annotated[Requester, Depends(FILES, scope="function")]
FieldsTurn = Annotated[Requester, Depends(FIELDS, scope="function")]
CompletionTurn = Annotated[Requester, Depends(COMPLETIONS, scope="function")]
LIST_TURN = Depends(LISTS, scope="function")
WEBHOOK_TEST_TURN = Depends(WEBHOOK_TESTS, scope="function")

ChatTurn = Annotated[Requester, Depends(CHATS)]  # lasts until the reply has been streamed
