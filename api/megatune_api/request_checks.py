"""Checks a request's key and size before its body is read. FastAPI's dependencies run only afterwards."""

import json
import re
from typing import Any
from urllib.parse import unquote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from megatune_api import signatures
from megatune_core import keys
from megatune_core.db.columns import UNSTORABLE
from megatune_core.errors import AuthenticationError, InvalidRequestError, TooLargeError
from megatune_core.service import Service
from megatune_core.storage.scratch import require_space

MAX_JSON_BYTES = 2**20
MAX_JSON_DEPTH = 32

_OPEN = re.compile(r"/|/dashboard/.*|/favicon\.ico|/healthz|/openapi\.json")
_TAKES_A_FILE = re.compile(r"/v1/files|/v1/uploads/[^/]+/parts")
_FORM_OVERHEAD_BYTES = 2**16


class RequestCheckMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        if UNSTORABLE.search(scope["path"] + unquote(scope["query_string"].decode("latin-1"))):
            raise InvalidRequestError("The URL holds a NUL.")
        if not _OPEN.fullmatch(scope["path"]):
            request.state.caller = await run_in_threadpool(self._identify, request)
            if request.method == "POST":
                is_upload = _TAKES_A_FILE.fullmatch(scope["path"])
                receive = self._admit_file(request) if is_upload else await _admit_json(request)
        return await self._app(scope, receive, send)

    def _identify(self, request: Request) -> keys.Caller:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if caller := keys.caller_with_secret(self._service.db, self._service.settings, secret.strip()):
                return caller
            raise AuthenticationError("The API key is wrong, or has been revoked.")
        if (signature := request.query_params.get("signature")) and request.method in ("GET", "HEAD"):
            return signatures.verify(self._service, request.scope["path"], signature)
        raise AuthenticationError("Send an API key, as the header `Authorization: Bearer KEY`.")

    def _admit_file(self, request: Request) -> Receive:
        settings = self._service.settings
        receive = _limited(request, settings.max_upload_bytes, "A file", slack=_FORM_OVERHEAD_BYTES)
        # It is spooled first, and then copied to where it can be checked.
        require_space(settings.scratch_dir, 2 * _declared_size(request), "this upload")
        return receive


async def _admit_json(request: Request) -> Receive:
    body = await Request(request.scope, _limited(request, MAX_JSON_BYTES, "A JSON body")).body()
    try:
        _check_json(json.loads(body or b"null"), ())
    except RecursionError:
        raise _too_deep(()) from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not JSON: {error}.") from None
    MutableHeaders(scope=request.scope)["content-type"] = "application/json"  # which `curl -d` does not say
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await request.receive()

    return replay


def _check_json(value: Any, path: tuple[str, ...]) -> None:
    if isinstance(value, str) and UNSTORABLE.search(value):
        param = ".".join(path) or None
        raise InvalidRequestError(f"{param or 'The body'} holds a NUL or half a surrogate pair.", param=param)
    if isinstance(value, dict | list):
        if len(path) >= MAX_JSON_DEPTH:
            raise _too_deep(path)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_json(key, path)
            _check_json(item, (*path, str(key)))


def _too_deep(path: tuple[str, ...]) -> InvalidRequestError:
    return InvalidRequestError(
        f"JSON may nest at most {MAX_JSON_DEPTH} deep.", param=path[0] if path else None
    )


def _limited(request: Request, limit: int, what: str, slack: int = 0) -> Receive:
    """Refuses at once if the size is declared, and otherwise as soon as it is passed."""
    refusal = TooLargeError(f"{what} may have at most {limit} bytes.")
    if _declared_size(request) > limit + slack:
        raise refusal
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit + slack:
            raise refusal
        return message

    return receive


def _declared_size(request: Request) -> int:
    return int(request.headers.get("content-length", 0))
