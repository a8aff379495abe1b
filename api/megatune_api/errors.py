"""Every failure becomes OpenAI's error object here."""

import errno
import logging

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from megatune_core.db.columns import storable
from megatune_core.db.database import OUTAGES, describe_outage, is_full
from megatune_core.db.tables import Json
from megatune_core.errors import (
    DiskFullError,
    InvalidRequestError,
    ServiceError,
    TooManyRequestsError,
    UnavailableError,
)
from megatune_core.processes.children import ChildError
from megatune_core.processes.redaction import redact
from megatune_engine.errors import DownloadError, EngineError

log = logging.getLogger(__name__)

_WORTH_RETRYING = (500, 503)
_STATUS_OF_CODE = {"too_large": 413, DownloadError.code: 503, "timeout": 504, "disk_full": 507}
# In place of pydantic's own, by its type of error.
_WORDINGS = {
    "missing": "is required",
    "extra_forbidden": "is not a known field",
    "model_attributes_type": "must be a JSON object",
    "dict_type": "must be a JSON object",
}


def install(app: FastAPI) -> None:
    """Replaces FastAPI's own handlers for these two. `MonitoringMiddleware` answers every other exception."""

    async def handle(request: Request, error: Exception) -> JSONResponse:
        return error_response(error)

    app.add_exception_handler(HTTPException, handle)
    app.add_exception_handler(RequestValidationError, handle)


def error_response(error: Exception) -> JSONResponse:
    failure = as_service_error(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if failure.status == 401:
        headers["www-authenticate"] = "Bearer"
    if failure.status not in _WORTH_RETRYING and not isinstance(failure, TooManyRequestsError):
        headers["x-should-retry"] = "false"  # the SDK would repeat a 409, a 429 or a 507
    return JSONResponse(error_body(failure), failure.status, headers)


def error_body(failure: ServiceError) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(failure.status, "server_error" if failure.status >= 500 else "invalid_request_error")
    fields = {"message": redact(str(failure)), "type": kind, "param": failure.param, "code": failure.code}
    return {"error": storable(fields)}


def as_service_error(error: BaseException) -> ServiceError:
    match error:
        case ServiceError():
            return error
        case ChildError(code=code) if code in _STATUS_OF_CODE:
            return ServiceError(str(error), code=code, status=_STATUS_OF_CODE[code])
        case EngineError() | ChildError(by_input=True):
            return InvalidRequestError(str(error), param=error.param, code=error.code)
        case ChildError():
            return ServiceError(str(error), code=error.code)
        case RequestValidationError():
            return _first_problem(error)
        case HTTPException():
            code = "not_found" if error.status_code == 404 else "invalid_request"
            return ServiceError(f"{error.detail.rstrip('.')}.", code=code, status=error.status_code)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return DiskFullError("The server's disk is full. Delete old jobs or files, then try again.")
    if is_full(error):
        return DiskFullError("The database's disk is full. Delete old jobs or files, then try again.")
    if isinstance(error, OUTAGES):
        log.warning("The database is out of reach: %s", describe_outage(error))
        return UnavailableError("The database is out of reach. Try again shortly.")
    log.error("The request broke down.", exc_info=error)
    return ServiceError(
        f"The server hit {type(error).__name__}. Its log has the details, under this request's id."
    )


def _first_problem(error: RequestValidationError) -> ServiceError:
    """The input is left out: it may be huge, secret, or a NaN that JSON cannot carry."""
    problem = error.errors()[0]
    param = ".".join(str(part) for part in problem["loc"][1:]) or None
    subject = param or "The body"
    if wording := _WORDINGS.get(problem["type"]):
        return InvalidRequestError(f"{subject} {wording}.", param=param)
    cause = problem["msg"].removeprefix("Value error, ")
    return InvalidRequestError(f"{subject}: {cause}.", param=param)
