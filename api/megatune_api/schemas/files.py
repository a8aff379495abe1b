"""Files and uploads."""

from typing import Annotated, Literal

from pydantic import Field

from megatune_api.schemas.common import Body, Reply, Seconds

LONGEST_FILENAME = 255
LIFETIMES = {"ge": 3600, "le": 30 * 24 * 3600}


class FileObject(Reply):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: Seconds
    expires_at: Seconds | None
    filename: str
    purpose: Literal["fine-tune", "fine-tune-results"]
    status: Literal["uploaded", "processed", "error"]
    status_details: str | None


class Expiry(Body):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Field(ge=LIFETIMES["ge"], le=LIFETIMES["le"])]


class UploadRequest(Body):
    bytes: int = Field(ge=1, examples=[2**31])
    filename: str = Field(min_length=1, max_length=LONGEST_FILENAME, examples=["train.jsonl"])
    mime_type: str = Field(examples=["text/jsonl"])
    purpose: Literal["fine-tune"]
    expires_after: Expiry | None = None


class CompletionOfUpload(Body):
    part_ids: list[str]
    md5: str | None = None


class UploadObject(Reply):
    id: str
    object: Literal["upload"] = "upload"
    bytes: int
    created_at: Seconds
    expires_at: Seconds
    filename: str
    purpose: Literal["fine-tune"] = "fine-tune"
    status: Literal["pending", "completed", "cancelled", "expired"]
    file: FileObject | None = None


class PartObject(Reply):
    id: str
    object: Literal["upload.part"] = "upload.part"
    created_at: Seconds
    upload_id: str
