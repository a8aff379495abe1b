"""Files and uploads."""

import codecs
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from megatune_api.schemas.common import RequestModel, ResponseModel, Timestamp

LONGEST_FILENAME = 255
# Python counts these as text encodings, but they escape strings and do not read files.
_ESCAPE_CODECS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape")


def _check_encoding(name: str) -> str:
    with suppress(LookupError, ValueError):
        "".encode(name)  # unlike codecs.lookup, this refuses codecs such as hex and rot13
        if codecs.lookup(name).name not in _ESCAPE_CODECS:
            return name
    raise ValueError(f"{name!r} is not a known text encoding. Use a name such as utf-8, cp1250 or shift_jis")


Encoding = Annotated[str, Field(max_length=64, examples=["cp1250"]), AfterValidator(_check_encoding)]
Lifetime = Annotated[int, Field(ge=3600, le=30 * 24 * 3600)]


class FileObject(ResponseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: Timestamp
    expires_at: Timestamp | None
    filename: str
    purpose: Literal["fine-tune", "fine-tune-results"]
    status: Literal["uploaded", "processed", "error"]
    status_details: str | None
    encoding: str | None


class Expiry(RequestModel):
    anchor: Literal["created_at"]
    seconds: Lifetime


class UploadRequest(RequestModel):
    bytes: int = Field(ge=1, examples=[2**31])
    filename: str = Field(min_length=1, max_length=LONGEST_FILENAME, examples=["train.jsonl"])
    mime_type: str = Field(examples=["text/jsonl"])
    purpose: Literal["fine-tune"]
    expires_after: Expiry | None = None
    encoding: Encoding | None = None


class CompletionOfUpload(RequestModel):
    part_ids: list[str]
    md5: str | None = None


class UploadObject(ResponseModel):
    id: str
    object: Literal["upload"] = "upload"
    bytes: int
    created_at: Timestamp
    expires_at: Timestamp
    filename: str
    purpose: Literal["fine-tune"] = "fine-tune"
    status: Literal["pending", "completed", "cancelled", "expired"]
    file: FileObject | None = None
    encoding: str | None


class PartObject(ResponseModel):
    id: str
    object: Literal["upload.part"] = "upload.part"
    created_at: Timestamp
    upload_id: str
