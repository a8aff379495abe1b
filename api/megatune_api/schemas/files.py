"""Files and uploads."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from megatune_api.schemas.common import RequestModel, ResponseModel, Timestamp
from megatune_engine.data.formats import codec_name
from megatune_engine.errors import DataError

LONGEST_FILENAME = 255


def _check_encoding(name: str) -> str:
    try:
        codec_name(name)
    except DataError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    return name


Encoding = Annotated[
    str,
    Field(max_length=64, examples=["cp1250"], description="Of the text. By default it is detected."),
    AfterValidator(_check_encoding),
]
Lifetime = Annotated[int, Field(ge=3600, le=30 * 24 * 3600, description="Seconds until the file is deleted.")]
Sha256 = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")]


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
    sha256: str | None = Field(description="Null for results, and for files uploaded to the first release.")


class FileField(ResponseModel):
    name: str = Field(description="As `columns` takes it.")
    example: str = Field(description="Its first value that is not empty, shortened.")
    part: str | None = Field(description="The part that it plays without `columns`, such as `prompt`.")


class FileFields(ResponseModel):
    object: Literal["file.fields"] = "file.fields"
    fields: list[FileField]
    needs_columns: bool = Field(description="Without `columns`, the method cannot read most of these rows.")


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
