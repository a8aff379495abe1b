"""Workers, readiness and Prometheus metrics."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field
from sqlalchemy import select

from megatune_api.dependencies import Project, ServiceDep
from megatune_api.schemas.common import Page, ResponseModel, Timestamp
from megatune_core.db.tables import Worker
from megatune_core.jobs.scheduling import workers

router = APIRouter(tags=["System"])
open_router = APIRouter(tags=["System"])


class WorkerObject(ResponseModel):
    id: str
    object: Literal["worker"] = "worker"
    hostname: str
    device: str
    status: workers.State
    job_id: str | None
    warm_model: str | None
    gpu_name: str | None
    gpu_problem: str | None = Field(
        None, description="Why it trains on the CPU although its machine has a GPU."
    )
    gpu_bytes: int
    host_bytes: int
    disk_bytes: int
    cores: int
    started_at: Timestamp
    last_seen_at: Timestamp


class Health(ResponseModel):
    status: Literal["ok", "disk_full"]


@router.get("/v1/workers")
def list_workers(service: ServiceDep, project: Project) -> Page[WorkerObject]:
    """Every worker and its hardware. What one is doing for another project is not shown."""
    with service.db.read() as session:
        register = workers.list_all(session)
    shown = [
        WorkerObject(
            id=worker.id,
            hostname=worker.hostname,
            device=worker.device,
            status=state,
            job_id=job.id if job and job.project == project else None,
            warm_model=worker.warm_model if worker.warm_project == project else None,
            started_at=int(worker.started_at),
            last_seen_at=int(worker.last_seen_at),
            **worker.machine,
        )
        for worker, state, job in register
    ]
    return Page(data=shown)


@router.get("/metrics", response_class=PlainTextResponse)
def prometheus_metrics(request: Request) -> Response:
    """The whole service's metrics, in Prometheus's text format."""
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@open_router.get("/healthz")
def health(service: ServiceDep) -> Health:
    """Answers 200 if the database can be reached, and 503 if not. It needs no key.

    The broker is not checked, since jobs run without it. A full disk is still a 200, with the status `disk_full`, since
    users must be able to reach the API to free space.
    """
    with service.db.read() as session:
        session.execute(select(Worker.id).limit(1))
    return Health(status="disk_full" if service.db.reserve.is_disk_full else "ok")
