"""Watches the jobs that have event streams open, with one query for all of them.

A stream sleeps until its job has changed, and the streams of one job then share a read.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio
from sqlalchemy import func, select

from megatune_api.schemas.jobs import job_objects
from megatune_api.schemas.progress import EventObject
from megatune_core.db.database import Database
from megatune_core.db.tables import Event, Job, Json
from megatune_core.jobs import actions
from megatune_core.jobs.results import curves

_POLL_SECONDS = 0.25
_PAGE = 1000
_LAST_EVENT = select(func.max(Event.id)).where(Event.job_id == Job.id).scalar_subquery()
# Enough of each job to tell that it has changed. Any other change to it also adds an event.
_STATES = select(Job.id, Job.status, Job.step, Job.total_steps, Job.progress, Job.latest_metrics, _LAST_EVENT)


class Position(NamedTuple):
    event_id: int
    step: int


@dataclass(frozen=True)
class News:
    status: str
    job: str  # as JSON
    rows: list[Json]
    events: list[tuple[int, str]]  # ids, with their events as JSON
    has_more: bool


@dataclass
class WatchedJob:
    id: str
    project: str
    streams: int = 0
    state: object = None  # its row of `_STATES` at the last poll
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # replaced each time that it is set
    # Reads under way that began after the last change. Streams at the same position share one.
    reads: dict[Position, asyncio.Task[News | None]] = field(default_factory=dict)


class JobWatcher:
    def __init__(self, db: Database, closing: threading.Event) -> None:
        self.closing = closing
        self._db = db
        self._jobs: dict[str, WatchedJob] = {}
        self._polling: asyncio.Task[None] | None = None
        self._threads: defaultdict[str, anyio.CapacityLimiter] = defaultdict(lambda: anyio.CapacityLimiter(1))

    @contextmanager
    def watching(self, project: str, job_id: str) -> Iterator[WatchedJob]:
        job = self._jobs.setdefault(job_id, WatchedJob(job_id, project))
        job.streams += 1
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            yield job
        finally:
            job.streams -= 1
            if not job.streams:
                del self._jobs[job_id]

    async def news(self, job: WatchedJob, after: Position) -> News | None:
        """The job, and its metrics and events past `after`. None if it has been deleted.

        A project's reads run one at a time, so that its streams cannot take every thread.
        """
        reads = job.reads
        if after not in reads:
            read = anyio.to_thread.run_sync(self._read, job.id, after, limiter=self._threads[job.project])
            reads[after] = asyncio.create_task(read)
            reads[after].add_done_callback(lambda _: reads.pop(after))
        return await asyncio.shield(reads[after])

    async def _poll(self) -> None:
        while self._jobs:
            await asyncio.sleep(_POLL_SECONDS)
            jobs, states = list(self._jobs.values()), {}
            with suppress(Exception):  # every stream then wakes, and its own read reports the error
                states = await anyio.to_thread.run_sync(self._states_of, [job.id for job in jobs])
            for job in jobs:
                if job.id not in states or states[job.id] != job.state or self.closing.is_set():
                    job.changed.set()
                    job.state = states.get(job.id)
                    job.changed = asyncio.Event()
                    job.reads = {}

    def _states_of(self, job_ids: Collection[str]) -> dict[str, object]:
        with self._db.read() as session:
            rows = session.execute(_STATES.where(Job.id.in_(job_ids))).all()
            places = actions.queue_positions(session, rows)
        return {row.id: (*row, places.get(row.id)) for row in rows}

    def _read(self, job_id: str, after: Position) -> News | None:
        with self._db.read() as session:
            # The job is read first: if it has finished, the reads below cannot miss its last rows.
            if (job := session.get(Job, job_id)) is None:
                return None
            shown = job_objects(session, [job])[0].model_dump_json()
            rows = curves.read(session, job_id, after=after.step, limit=_PAGE)
            newer = select(Event).where(Event.job_id == job_id, Event.id > after.event_id)
            found = session.scalars(newer.order_by(Event.id).limit(_PAGE))
            events = [(event.id, EventObject.of(event).model_dump_json()) for event in found]
        return News(job.status, shown, rows, events, has_more=_PAGE in (len(rows), len(events)))
