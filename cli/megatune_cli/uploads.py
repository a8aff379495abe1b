"""Sending data files to the service, unless it has them already."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from megatune_cli.client import Client, Json
from megatune_cli.data.joining import join
from megatune_cli.data.shards import format_of
from megatune_cli.data.sources import find_source
from megatune_cli.display.console import note
from megatune_cli.display.progress import transfer_bar
from megatune_cli.errors import CommandError, InputError

PART_BYTES = 16 * 2**20
_POLL_SECONDS = 0.2
_LIFETIME = 24 * 3600  # of a file that is not to be kept
_LEAST_LIFE_LEFT = 2 * 3600  # for a file to be used again: the other files may take long to go up


class Uploader:
    def __init__(self, client: Client, encoding: str | None, lifetime: int | None) -> None:
        self._client, self._encoding, self._lifetime = client, encoding, lifetime
        self._files: dict[str, Json] = {}  # by id
        self._new_ids: list[str] = []

    def send(self, shards: Sequence[Path]) -> str:
        """The id of one file that holds all of `shards`."""
        with TemporaryDirectory(prefix="megatune-") as folder:
            path = join(shards, Path(folder))
            name = path.name.encode(errors="replace").decode()  # a file's name need not be UTF-8
            if file := self._earlier_copy(path):
                note(f"{name} is already uploaded, as {file['id']} ({file['filename']})", "dim")
            else:
                file = self._upload(path, name)
                self._new_ids.append(file["id"])
        self._files[file["id"]] = file
        if file["status"] == "error":
            raise InputError(file["status_details"])
        return file["id"]

    def wait_until_checked(self) -> None:
        for file in self._files.values():
            while file["status"] == "uploaded":
                time.sleep(_POLL_SECONDS)
                file = self._client.get(f"/files/{file['id']}")
            if file["status"] == "error":
                raise InputError(file["status_details"])

    def keep_all(self) -> None:
        for file in self._files.values():
            if file["expires_at"]:
                self._client.post(f"/files/{file['id']}/keep")

    def discard_new(self) -> None:
        for file_id in self._new_ids:
            with suppress(CommandError):  # the failure that led here is the one to report
                self._client.delete(f"/files/{file_id}")

    def _earlier_copy(self, path: Path) -> Json | None:
        """An uploaded file with the same bytes, format and encoding, which has no error and will last long enough."""
        with path.open("rb") as source:
            sha256 = hashlib.file_digest(source, "sha256").hexdigest()
        for file in self._client.items("/files", purpose="fine-tune", sha256=sha256):
            if file.get("sha256") != sha256:  # an older service knows no sums, and lists every file
                return None
            has_same_format = format_of(file["filename"]) == format_of(path.name)
            is_alike = has_same_format and file["encoding"] == self._encoding
            lasts = not file["expires_at"] or file["expires_at"] > time.time() + _LEAST_LIFE_LEFT
            if is_alike and lasts and file["status"] != "error":
                return file
        return None

    def _upload(self, path: Path, name: str) -> Json:
        size = path.stat().st_size
        fields: Json = {"purpose": "fine-tune"} | ({"encoding": self._encoding} if self._encoding else {})
        with transfer_bar(f"Uploading {name}", size) as show:
            if size <= PART_BYTES:
                if self._lifetime:
                    fields["expires_after[seconds]"] = self._lifetime
                return self._client.post("/files", data=fields, files={"file": (name, path.read_bytes())})
            if self._lifetime:
                fields["expires_after"] = {"anchor": "created_at", "seconds": self._lifetime}
            details = {"filename": name, "bytes": size, "mime_type": "application/octet-stream"}
            return _upload_in_parts(self._client, path, fields | details, show)


@contextmanager
def uploading(client: Client, encoding: str | None, *, keep: bool) -> Iterator[Uploader]:
    """If the block fails, the files that it uploaded are deleted. Earlier copies that it reused are not.

    Unless `keep`, new files expire in a day, which leaves time to go from a preview to a job.
    """
    uploader = Uploader(client, encoding, None if keep else _LIFETIME)
    try:
        yield uploader
    except BaseException:
        uploader.discard_new()
        raise
    if keep:
        uploader.keep_all()


@contextmanager
def uploaded_source(client: Client, text: str, encoding: str | None = None) -> Iterator[str]:
    """Yields the id of one checked file with the data at `text`. Of several splits it takes the held-out one."""
    source = find_source(text)
    shards = source.fetch(evaluating=source.choose("test", "validation"))["evaluating"]
    with uploading(client, encoding, keep=True) as uploader:
        file_id = uploader.send(shards)
        uploader.wait_until_checked()
        yield file_id


def _upload_in_parts(client: Client, path: Path, request: Json, show: Callable[[int], None]) -> Json:
    upload = f"/uploads/{client.post('/uploads', request)['id']}"
    part_ids = []
    with path.open("rb") as source:
        while part := source.read(PART_BYTES):
            part_ids.append(client.post(f"{upload}/parts", files={"data": ("part", part)})["id"])
            show(source.tell())
    return client.post(f"{upload}/complete", {"part_ids": part_ids})["file"]
