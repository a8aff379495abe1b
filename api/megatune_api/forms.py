"""Receiving an uploaded file."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from fastapi import Request, Response, UploadFile
from fastapi.routing import APIRoute

from megatune_core.storage.scratch import write_file

_MOST_FIELDS = 32
_MOST_FIELD_BYTES = 2**14


class SmallFormRoute(APIRoute):
    """A form's file goes to disk, but its other fields stay in memory, and by default may take a gigabyte."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_within_limits(request: Request) -> Response:
            # The request keeps the form, so FastAPI does not parse it again.
            async with request.form(max_files=1, max_fields=_MOST_FIELDS, max_part_size=_MOST_FIELD_BYTES):
                return await handle(request)

        return handle_within_limits if self.body_field else handle


def copy_to(folder: Path, upload: UploadFile) -> Path:
    path = folder / "upload"
    write_file(path, iter(lambda: upload.file.read(2**20), b""), upload.size or 0, "this upload")
    return path
