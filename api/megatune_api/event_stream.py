"""Streams a job as server-sent events. Each id holds the last event and step sent, so a client can resume."""

import json
import re
import threading
import time
from collections.abc import AsyncIterator

import anyio
from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from sqlalchemy import select
from starlette.concurrency import run_in_threadpool

from megatune_api import errors
from megatune_api.schemas.jobs import job_objects
from megatune_api.schemas.progress import EventObject
from megatune_core.db.database import Database
from megatune_core.db.tables import Event, Job
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs import curves
from megatune_core.jobs.lifecycle import FINISHED

_POLL_SECONDS = 0.25
_KEEPALIVE_SECONDS = 15
_PAGE = 1000
_POSITION = re.compile(r"(\d{1,18}):(-1|\d{1,18})", re.ASCII)


class JobStream:
    def __init__(self, db: Database, job_id: str, last_event_id: str | None, after_step: int) -> None:
        self._db = db
        self._job_id = job_id
        self._event_id, self._step = 0, after_step
        self._job_as_sent = ""
        self._is_behind = self._is_over = False
        if last_event_id:
            if not (position := _POSITION.fullmatch(last_event_id)):
                raise InvalidRequestError(
                    "Last-Event-ID is not an id from this stream.", param="Last-Event-ID"
                )
            self._event_id, self._step = int(position[1]), int(position[2])

    async def frames(self, closing: threading.Event) -> AsyncIterator[bytes]:
        sent_at = time.monotonic()
        while not (self._is_over or closing.is_set()):
            try:
                frames = await run_in_threadpool(self._new_frames)
            except Exception as error:  # the HTTP status has been sent, so the error goes out as an event
                yield self._frame("error", json.dumps(errors.error_body(errors.as_service_error(error))))
                return
            if frames or time.monotonic() - sent_at > _KEEPALIVE_SECONDS:
                yield frames or KEEPALIVE_COMMENT
                sent_at = time.monotonic()
            if not (self._is_behind or self._is_over):
                await anyio.sleep(_POLL_SECONDS)

    def _new_frames(self) -> bytes:
        with self._db.read() as session:
            # The job is read first: if it has finished, the reads below cannot miss its last rows.
            job = session.get(Job, self._job_id)
            if job is None:
                return self._done("deleted")
            shown = job_objects(session, [job])[0].model_dump_json()
            rows = curves.read(session, job.id, after=self._step, limit=_PAGE)
            newer = select(Event).where(Event.job_id == job.id, Event.id > self._event_id)
            events = session.scalars(newer.order_by(Event.id).limit(_PAGE)).all()
        frames = [self._frame("job", shown)] if shown != self._job_as_sent else []
        self._job_as_sent = shown
        for row in rows:
            self._step = row["step"]
            frames.append(self._frame("metrics", json.dumps(row)))
        for event in events:
            self._event_id = event.id
            frames.append(self._frame("event", EventObject.of(event).model_dump_json()))
        self._is_behind = _PAGE in (len(rows), len(events))
        if job.status in FINISHED and not self._is_behind:
            frames.append(self._done(job.status))
        return b"".join(frames)

    def _done(self, status: str) -> bytes:
        self._is_over = True
        return self._frame("done", json.dumps({"status": status}))

    def _frame(self, name: str, data: str) -> bytes:
        return format_sse_event(data_str=data, event=name, id=f"{self._event_id}:{self._step}")
