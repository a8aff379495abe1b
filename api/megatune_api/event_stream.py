"""Streams a job as server-sent events. Each id holds the last event and step sent, so a client can resume."""

import json
import re
import time
from collections.abc import AsyncIterator

import anyio
from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event

from megatune_api import errors
from megatune_api.job_watcher import JobWatcher, News, Position
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs.scheduling.lifecycle import FINISHED

_KEEPALIVE_SECONDS = 15
_POSITION = re.compile(r"(\d{1,18}):(-1|\d{1,18})", re.ASCII)


class JobStream:
    def __init__(self, last_event_id: str | None, after_step: int) -> None:
        self._event_id, self._step = 0, after_step
        self._job_as_sent = ""
        if last_event_id:
            if not (position := _POSITION.fullmatch(last_event_id)):
                raise InvalidRequestError(
                    "Last-Event-ID is not an id from this stream.", param="Last-Event-ID"
                )
            self._event_id, self._step = int(position[1]), int(position[2])

    async def frames(self, watcher: JobWatcher, project: str, job_id: str) -> AsyncIterator[bytes]:
        sent_at = time.monotonic()
        with watcher.watching(project, job_id) as job:
            while not watcher.closing.is_set():
                changed = job.changed  # taken before the read, so that no change can fall between the two
                try:
                    news = await watcher.news(job, Position(self._event_id, self._step))
                except Exception as error:  # the HTTP status has been sent, so the error goes out as an event
                    body = errors.error_body(errors.as_service_error(error))
                    yield self._frame("error", json.dumps(body))
                    return
                if news and (frames := self._frames_of(news)):
                    yield frames
                    sent_at = time.monotonic()
                if news is None or (news.status in FINISHED and not news.has_more):
                    yield self._frame("done", json.dumps({"status": news.status if news else "deleted"}))
                    return
                while not (news.has_more or changed.is_set()):
                    with anyio.move_on_after(sent_at + _KEEPALIVE_SECONDS - time.monotonic()) as silence:
                        await changed.wait()
                    if silence.cancelled_caught:
                        yield KEEPALIVE_COMMENT
                        sent_at = time.monotonic()

    def _frames_of(self, news: News) -> bytes:
        frames = [self._frame("job", news.job)] if news.job != self._job_as_sent else []
        self._job_as_sent = news.job
        for row in news.rows:
            self._step = row["step"]
            frames.append(self._frame("metrics", json.dumps(row)))
        for event_id, event in news.events:
            self._event_id = event_id
            frames.append(self._frame("event", event))
        return b"".join(frames)

    def _frame(self, name: str, data: str) -> bytes:
        return format_sse_event(data_str=data, event=name, id=f"{self._event_id}:{self._step}")
