"""FastAPI dependencies that routes share. They are coroutines, as FastAPI runs a plain function in a thread."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request

from megatune_core.service import Service


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _project(request: Request) -> str:
    return request.state.caller.project


After = Annotated[str | None, Query(description="The id of the last item of the previous page.")]
Limit = Annotated[int, Query(ge=1, le=10_000, description="The most items in a page.")]


@dataclass(frozen=True)
class Paging:
    after: str | None
    limit: int


async def _paging(after: After = None, limit: Limit = 20) -> Paging:
    return Paging(after, limit)


ServiceDep = Annotated[Service, Depends(_service)]
Project = Annotated[str, Depends(_project)]
PagingDep = Annotated[Paging, Depends(_paging)]
