"""The routes that jobs, evaluations and exports share, as they share one lifecycle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar

import anyio
from fastapi import APIRouter, Query
from fastapi.responses import PlainTextResponse
from sqlalchemy import select
from sqlalchemy.orm import Session

from megatune_api.dependencies import Limit, Paging, Project, ServiceDep
from megatune_api.lanes import LIST_TURN
from megatune_api.schemas.common import Deleted, Page, page_of
from megatune_api.schemas.progress import EVENT_PREFIX, EventObject
from megatune_api.schemas.queued import QueuedObject
from megatune_core.db.database import find_job
from megatune_core.db.tables import Event, Job, JobLog, Kind
from megatune_core.jobs import actions, listing
from megatune_core.service import Service

Shown = TypeVar("Shown", bound=QueuedObject)


@dataclass(frozen=True)
class QueuedResource(Generic[Shown]):
    """One kind of queued work. `objects` turns its rows into the objects, of type `schema`, that replies show."""

    kind: Kind
    schema: type[Shown]
    objects: Callable[[Session, Sequence[Job]], list[Shown]]

    def show(self, service: Service, job: Job) -> Shown:
        with service.db.read() as session:
            return self.objects(session, [job])[0]

    def page(self, service: Service, project: str, paging: Paging, **filters: Any) -> Page[Shown]:
        with service.db.read() as session:
            rows = listing.newest_first(
                session, project, self.kind, limit=paging.limit + 1, after=paging.after, **filters
            )
            return Page(data=self.objects(session, rows[: paging.limit]), has_more=len(rows) > paging.limit)

    def router(self) -> APIRouter:
        """To be included under the path of the resource's list."""
        kind, schema, router = self.kind, self.schema, APIRouter(prefix="/{job_id}")

        @router.get("", name=f"get_{kind}", response_model=schema)
        async def get(service: ServiceDep, project: Project, job_id: str) -> Shown:
            """Its status, its progress and, once it has succeeded, its results."""

            def read() -> Shown:
                with service.db.read() as session:
                    return self.objects(session, [find_job(session, project, job_id, kind)])[0]

            # Async because clients poll it: FastAPI would use a second thread to validate a plain function's reply.
            return await anyio.to_thread.run_sync(read)

        @router.post("/cancel", name=f"cancel_{kind}", response_model=schema)
        def cancel(service: ServiceDep, project: Project, job_id: str) -> Shown:
            """Stop it for good. The checkpoints that it has stored are kept, but it cannot be resumed."""
            return self.show(service, actions.cancel(service, project, job_id, kind))

        @router.post("/pause", name=f"pause_{kind}", response_model=schema)
        def pause(service: ServiceDep, project: Project, job_id: str) -> Shown:
            """If it is running, it saves what it can first, and then frees its worker."""
            return self.show(service, actions.pause(service, project, job_id, kind))

        @router.post("/resume", name=f"resume_{kind}", response_model=schema)
        def resume(service: ServiceDep, project: Project, job_id: str) -> Shown:
            """Queue it again after a pause or a failure, or call off a pause. It goes on from what it had saved."""
            return self.show(service, actions.resume(service, project, job_id, kind))

        @router.delete("", name=f"delete_{kind}")
        def delete(service: ServiceDep, project: Project, job_id: str) -> Deleted:
            """Delete it with its checkpoints, curves and results. It is a 409 while it runs, or they are needed."""
            actions.delete(service, project, job_id, kind)
            return Deleted(id=job_id, object=schema.model_fields["object"].default)

        @router.get(
            "/log", name=f"get_{kind}_log", response_class=PlainTextResponse, dependencies=[LIST_TURN]
        )
        def get_log(service: ServiceDep, project: Project, job_id: str) -> str:
            """The end of what its processes have printed, with secrets masked."""
            with service.db.read() as session:
                log = session.get(JobLog, find_job(session, project, job_id, kind).id)
            return log.text if log else ""

        name = "list_events" if kind == Kind.TRAINING else f"list_{kind}_events"

        @router.get("/events", name=name, dependencies=[LIST_TURN])
        def list_events(
            service: ServiceDep,
            project: Project,
            job_id: str,
            after: Annotated[str | None, Query(pattern=rf"^{EVENT_PREFIX}[0-9]{{1,18}}$")] = None,
            limit: Limit = 20,
            type: Literal["message", "metrics"] | None = None,
        ) -> Page[EventObject]:
            """Its events, newest first. `type=message` leaves out those that only repeat a step's metrics."""
            query = select(Event).filter_by(job_id=job_id).order_by(Event.id.desc()).limit(limit + 1)
            if after:
                query = query.where(Event.id < int(after.removeprefix(EVENT_PREFIX)))
            if type:
                query = query.where(Event.step.is_(None) if type == "message" else Event.step.is_not(None))
            with service.db.read() as session:
                find_job(session, project, job_id, kind)
                return page_of(session.scalars(query).all(), limit, EventObject.of)

        return router
