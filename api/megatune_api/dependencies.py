"""FastAPI dependencies that routes share. They are coroutines, as FastAPI runs a plain function in a thread."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request

from megatune_core.service import Service


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _project(request: Request) -> str:
    return request.state.caller.project


@dataclass(frozen=True)
class Paging:
    after: str | None
    limit: int


async def _paging(
    after: Annotated[str | None, Query(description="The id of the last item of the previous page.")] = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 20,
) -> Paging:
    return Paging(after, limit)


ServiceDep = Annotated[Service, Depends(_service)]
Project = Annotated[str, Depends(_project)]
PagingDep = Annotated[Paging, Depends(_paging)]
StepQuery = Annotated[int | None, Query(ge=-1, le=2**31 - 1)]
