"""Sends stored files, alone or as a tar, in constant memory and with Range.

A download is a list of stored files and literal bytes. Their sizes are known, so a tar that is put together
as it is sent still has a Content-Length and can be resumed.
"""

import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from megatune_core.errors import ServiceError
from megatune_core.storage.backend import Storage

BINARY: dict[int | str, dict] = {
    status: {"description": text, "content": {"application/octet-stream": {}}}
    for status, text in {200: "All the bytes", 206: "The range that was asked for"}.items()
}

_RANGE = re.compile(r"bytes=(\d{0,18})-(\d{0,18})", re.ASCII)


@dataclass(frozen=True)
class StoredFile:
    key: str
    size: int

    def __len__(self) -> int:
        return self.size


ByteSource = StoredFile | bytes


def tar_of(files: Mapping[str, StoredFile], modified_at: float) -> list[ByteSource]:
    sources: list[ByteSource] = []
    for name, file in files.items():
        entry = tarfile.TarInfo(name)
        entry.size, entry.mtime = file.size, int(modified_at)
        sources += [entry.tobuf(tarfile.PAX_FORMAT), file, bytes(-file.size % tarfile.BLOCKSIZE)]
    return [*sources, bytes(2 * tarfile.BLOCKSIZE)]


def download(
    request: Request, storage: Storage, sources: Sequence[ByteSource], filename: str, version: str
) -> Response:
    for source in sources:  # checked first, as no error can be sent after the headers
        if isinstance(source, StoredFile) and storage.size(source.key) != source.size:
            raise ServiceError(f"{source.key} is missing from the storage, or damaged.", code="storage_error")
    size = sum(map(len, sources))
    etag = f'"{version}"'
    headers = {"accept-ranges": "bytes", "etag": etag, "content-disposition": _disposition(filename)}
    is_unchanged = request.headers.get("if-range", etag) == etag
    part = _requested_range(request.headers.get("range", ""), size) if is_unchanged else None
    start, stop = part or (0, size)
    headers["content-length"] = str(stop - start)
    if part:
        headers["content-range"] = f"bytes {start}-{stop - 1}/{size}"
    body = _read(storage, sources, start, stop) if request.method == "GET" else iter(())
    return StreamingResponse(body, 206 if part else 200, headers, "application/octet-stream")


def _requested_range(header: str, size: int) -> tuple[int, int] | None:
    """`(start, stop)`, or None to send everything. HTTP lets a server ignore several ranges, or a malformed one."""
    match = _RANGE.fullmatch(header)
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    if first:
        start = int(first)
        stop = min(int(last) + 1, size) if last else size
    else:  # "bytes=-N" asks for the last N
        start, stop = max(0, size - int(last)), size
    if start >= stop:
        raise HTTPException(
            416, f"The range is outside the {size} bytes", {"content-range": f"bytes */{size}"}
        )
    return start, stop


def _read(storage: Storage, sources: Sequence[ByteSource], start: int, stop: int) -> Iterator[bytes]:
    for source in sources:
        first, last = max(start, 0), min(stop, len(source))
        if first < last and isinstance(source, StoredFile):
            yield from storage.read(source.key, first, last)
        elif first < last and isinstance(source, bytes):
            yield source[first:last]
        start, stop = start - len(source), stop - len(source)


def _disposition(filename: str) -> str:
    """A user chose the name: it must not end the header, or reach out of the folder that it is saved in."""
    name = re.sub(r"[\\/\x00-\x1f]", "_", filename)
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"
