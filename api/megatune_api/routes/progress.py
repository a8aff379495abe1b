"""A job's curves and samples, and the stream that follows it."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Field
from sqlalchemy import select

from megatune_api.dependencies import Project, ServiceDep
from megatune_api.event_stream import JobStream
from megatune_api.lanes import LIST_TURN, STREAMS
from megatune_api.schemas.common import Page, page_of
from megatune_api.schemas.progress import MetricRow, SamplesOfStep
from megatune_core.db.database import find_job
from megatune_core.db.tables import SampleSet
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs.results import curve_means, curves

router = APIRouter(prefix="/v1/fine_tuning/jobs/{job_id}", tags=["Jobs"])

_Step = Annotated[int | None, Field(ge=-1, le=2**31 - 1)]
_AfterStep = Annotated[_Step, Query(description="Only steps above this one.")]
_BeforeStep = Annotated[_Step, Query(description="Only steps below this one.")]


@router.get("/metrics", response_model=Page[MetricRow], dependencies=[LIST_TURN])
def list_metrics(
    service: ServiceDep,
    project: Project,
    job_id: str,
    after_step: _AfterStep = None,
    before_step: _BeforeStep = None,
    max_points: Annotated[int | None, Query(ge=1, le=1_000_000, description="The most rows.")] = None,
    mean_of: Annotated[
        int | None, Query(ge=1, description="Give the mean of each so many steps, as one row.")
    ] = None,
) -> Response:
    """A job's curves: one row for each step, ascending.

    For a long job, `max_points` picks a subset that keeps the spikes, and `mean_of` averages groups of steps.
    """
    if max_points and mean_of:
        raise InvalidRequestError("Give max_points or mean_of, not both.", param="mean_of")
    after = -1 if after_step is None else after_step
    with service.db.read() as session:
        find_job(session, project, job_id)
    if mean_of:
        rows = curve_means.read(service.db, job_id, after=after, before=before_step, mean_of=mean_of)
    elif max_points:
        with service.db.read() as session:
            rows = curves.read_thinned(
                session, job_id, after=after, before=before_step, max_points=max_points
            )
    else:
        rows = list(curves.read_in_pages(service.db, job_id, after=after, before=before_step))
    return JSONResponse({"object": "list", "data": rows, "has_more": False})  # too many rows to validate each


@router.get("/samples", dependencies=[LIST_TURN])
def list_samples(
    service: ServiceDep,
    project: Project,
    job_id: str,
    step: Annotated[_Step, Query(description="Only this step.")] = None,
    after_step: _AfterStep = None,
    before_step: _BeforeStep = None,
    order: Literal["asc", "desc"] = "asc",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Page[SamplesOfStep]:
    """Replies that the model generated during the job, grouped by step."""
    query = select(SampleSet).filter_by(job_id=job_id).limit(limit + 1)
    query = query.order_by(SampleSet.step if order == "asc" else SampleSet.step.desc())
    if step is not None:
        query = query.filter_by(step=step)
    if after_step is not None:
        query = query.where(SampleSet.step > after_step)
    if before_step is not None:
        query = query.where(SampleSet.step < before_step)
    with service.db.read() as session:
        find_job(session, project, job_id)
        return page_of(session.scalars(query).all(), limit, SamplesOfStep.model_validate)


@router.get(
    "/stream",
    dependencies=[Depends(STREAMS)],
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
def stream_job(
    request: Request,
    service: ServiceDep,
    project: Project,
    job_id: str,
    after_step: _AfterStep = None,
    last_event_id: Annotated[str | None, Header(description="Go on after the event with this id.")] = None,
) -> Response:
    """Replay a job's history and then follow it, as server-sent events.

    They are named `job`, `metrics` and `event`. The last is `done`, or `error` if the stream broke.
    """
    with service.db.read() as session:
        find_job(session, project, job_id)
    stream = JobStream(last_event_id, -1 if after_step is None else after_step)
    frames = stream.frames(request.app.state.job_watcher, project, job_id)
    return StreamingResponse(frames, media_type="text/event-stream", headers={"x-accel-buffering": "no"})
