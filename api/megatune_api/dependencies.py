"""What routes ask for by type. These are coroutines so that they cost no trip to a thread."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request

from megatune_core.service import Service

LARGEST_STEP = 2**31 - 1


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
Step = Annotated[int | None, Query(ge=-1, le=LARGEST_STEP)]
