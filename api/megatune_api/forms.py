"""Receiving an uploaded file."""

from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from fastapi import Request, Response, UploadFile
from fastapi.routing import APIRoute

_MOST_FIELDS = 32
_MOST_FIELD_BYTES = 2**14


class SmallFormRoute(APIRoute):
    """Limits a form's text fields. Starlette keeps them in memory, and by default lets them take a gigabyte."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_within_limits(request: Request) -> Response:
            # The request keeps the form, so FastAPI does not parse it again.
            async with request.form(max_files=1, max_fields=_MOST_FIELDS, max_part_size=_MOST_FIELD_BYTES):
                return await handle(request)

        return handle_within_limits if self.body_field else handle


def chunks_of(upload: UploadFile) -> Iterator[bytes]:
    return iter(lambda: upload.file.read(2**20), b"")
