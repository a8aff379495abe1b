"""The headers by which a retried request makes only one job, evaluation or export."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Header

from megatune_core.jobs.idempotency import RequestFingerprint


@dataclass(frozen=True)
class RetryHeaders:
    idempotency_key: str | None
    retry_count: int
    client_timeout: float | None

    def fingerprint(self, project: str, request: dict[str, Any]) -> RequestFingerprint:
        digest = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
        return RequestFingerprint(project=project, digest=digest, **vars(self))


async def _retry_headers(
    idempotency_key: Annotated[
        str | None,
        Header(max_length=255, description="Any unique text. A retry with the same one creates nothing."),
    ] = None,
    x_stainless_retry_count: Annotated[int, Header(ge=0, le=1000, include_in_schema=False)] = 0,
    x_stainless_read_timeout: Annotated[str, Header(include_in_schema=False)] = "",
) -> RetryHeaders:
    has_timeout = re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", x_stainless_read_timeout)
    timeout = float(x_stainless_read_timeout) if has_timeout else None
    return RetryHeaders(idempotency_key or None, x_stainless_retry_count, timeout)


Retries = Annotated[RetryHeaders, Depends(_retry_headers)]
