"""`/v1/links`"""

import re
import time
from typing import Literal
from urllib.parse import unquote

from fastapi import APIRouter, Request
from pydantic import Field

from megatune_api.dependencies import ServiceDep
from megatune_api.schemas.common import RequestModel, ResponseModel
from megatune_api.signatures import signed_url
from megatune_core.errors import InvalidRequestError

router = APIRouter(tags=["Checkpoints"])

_LIFETIME_SECONDS = 3600
_DOWNLOAD = re.compile(r"/v1/files/[\w-]+/content|/v1/fine_tuning/checkpoints/\w+/(archive|files/.+)")


class LinkRequest(RequestModel):
    path: str = Field(max_length=1024, examples=["/v1/fine_tuning/checkpoints/ftckpt_064f1c2a/archive"])


class Link(ResponseModel):
    object: Literal["link"] = "link"
    url: str
    expires_at: int


@router.post("/v1/links")
def create_link(request: Request, service: ServiceDep, body: LinkRequest) -> Link:
    """A URL that opens one download for an hour without a key, since a browser cannot add a header to a download."""
    path = unquote(body.path)
    if not _DOWNLOAD.fullmatch(path):
        raise InvalidRequestError(
            "path must be that of an archive, a checkpoint's file or a file's content.", param="path"
        )
    expires_at = int(time.time()) + _LIFETIME_SECONDS
    return Link(url=signed_url(service, request.state.caller, path, expires_at), expires_at=expires_at)
