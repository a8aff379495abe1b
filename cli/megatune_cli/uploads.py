"""Sending data files to the service."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from megatune_cli.client import Client, Json
from megatune_cli.display.progress import transfer_bar
from megatune_cli.errors import CommandError, InputError
from megatune_cli.job_file import JobFile

PART_BYTES = 16 * 2**20
_POLL_SECONDS = 0.2


@contextmanager
def uploaded(client: Client, job: JobFile, *, keep: bool) -> Iterator[Json]:
    """Upload a job's files and yield its request. They are deleted again on any failure, or unless `keep`."""
    with ExitStack() as cleanup:

        def send(path: Path) -> str:
            file = _upload(client, path, job.encoding)
            cleanup.callback(_discard, client, file["id"])
            _wait_until_checked(client, file)
            return file["id"]

        assert job.training_file is not None
        yield job.request(send(job.training_file), send(job.validation_file) if job.validation_file else None)
        if keep:
            cleanup.pop_all()


def _upload(client: Client, path: Path, encoding: str | None) -> Json:
    size = path.stat().st_size
    name = path.name.encode(errors="replace").decode()  # a file's name need not be UTF-8
    fields = {"purpose": "fine-tune"} | ({"encoding": encoding} if encoding else {})
    with transfer_bar(f"Uploading {name}", size) as show:
        if size <= PART_BYTES:
            return client.post("/files", data=fields, files={"file": (name, path.read_bytes())})
        details = {"filename": name, "bytes": size, "mime_type": "application/octet-stream"}
        return _upload_in_parts(client, path, fields | details, show)


def _upload_in_parts(client: Client, path: Path, request: Json, show: Callable[[int], None]) -> Json:
    upload = f"/uploads/{client.post('/uploads', request)['id']}"
    part_ids = []
    with path.open("rb") as source:
        while part := source.read(PART_BYTES):
            part_ids.append(client.post(f"{upload}/parts", files={"data": ("part", part)})["id"])
            show(source.tell())
    return client.post(f"{upload}/complete", {"part_ids": part_ids})["file"]


def _wait_until_checked(client: Client, file: Json) -> None:
    while file["status"] == "uploaded":
        time.sleep(_POLL_SECONDS)
        file = client.get(f"/files/{file['id']}")
    if file["status"] == "error":
        raise InputError(file["status_details"])


def _discard(client: Client, file_id: str) -> None:
    with suppress(CommandError):  # the failure that led here is the one to report
        client.delete(f"/files/{file_id}")
