"""Files and uploads."""

from typing import Annotated, Literal

from pydantic import Field

from megatune_api.schemas.common import RequestModel, ResponseModel, Timestamp

LONGEST_FILENAME = 255
LIFETIMES = {"ge": 3600, "le": 30 * 24 * 3600}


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


class Expiry(RequestModel):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Field(ge=LIFETIMES["ge"], le=LIFETIMES["le"])]


class UploadRequest(RequestModel):
    bytes: int = Field(ge=1, examples=[2**31])
    filename: str = Field(min_length=1, max_length=LONGEST_FILENAME, examples=["train.jsonl"])
    mime_type: str = Field(examples=["text/jsonl"])
    purpose: Literal["fine-tune"]
    expires_after: Expiry | None = None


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


class PartObject(ResponseModel):
    id: str
    object: Literal["upload.part"] = "upload.part"
    created_at: Timestamp
    upload_id: str
