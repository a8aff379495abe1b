"""Checks a request's key and size before its body is read. FastAPI's dependencies run only afterwards."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from megatune_api import lanes, signatures
from megatune_core import keys
from megatune_core.db.columns import UNSTORABLE
from megatune_core.errors import AuthenticationError, InvalidRequestError, TooLargeError
from megatune_core.service import Service
from megatune_core.storage.scratch import require_space

MAX_JSON_BYTES = 2**20
MAX_JSON_DEPTH = 32
MAX_JSON_VALUES = 100_000

_OPEN = re.compile(r"/|/dashboard/.*|/favicon\.ico|/healthz|/openapi\.json")
_TAKES_A_FILE = re.compile(r"/v1/files|/v1/uploads/[^/]+/parts")
_FORM_OVERHEAD_BYTES = 2**16
_SMALL_JSON_BYTES = 2**13


class RequestCheckMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._json_app = _limited(self._read_json, MAX_JSON_BYTES, "A JSON body")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        if UNSTORABLE.search(scope["path"] + unquote(scope["query_string"].decode("latin-1"))):
            raise InvalidRequestError("The URL holds a NUL.")
        app = self._app
        if not _OPEN.fullmatch(scope["path"]):
            request.state.caller = await run_in_threadpool(self._identify, request)
            if request.method == "POST":
                is_upload = _TAKES_A_FILE.fullmatch(scope["path"])
                app = self._upload_app(request) if is_upload else self._json_app
        return await app(scope, receive, send)

    def _identify(self, request: Request) -> keys.Caller:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if caller := keys.caller_with_secret(self._service.db, self._service.settings, secret.strip()):
                return caller
            raise AuthenticationError("The API key is wrong, or has been revoked.")
        if (signature := request.query_params.get("signature")) and request.method in ("GET", "HEAD"):
            return signatures.verify(self._service, request.scope["path"], signature)
        raise AuthenticationError("Send an API key, as the header `Authorization: Bearer KEY`.")

    def _upload_app(self, request: Request) -> ASGIApp:
        settings, size = self._service.settings, int(request.headers.get("content-length", 0))
        if size <= settings.max_upload_bytes + _FORM_OVERHEAD_BYTES:  # a larger one gets a 413, not a 507
            # Starlette spools the file to disk, and the route then copies it.
            require_space(settings.scratch_dir, 2 * size, "this upload")
        return _limited(self._spool, settings.max_upload_bytes, "A file", slack=_FORM_OVERHEAD_BYTES)

    async def _spool(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Check the free space again at each chunk: an upload may state no size, and others use the same disk."""

        async def receive_if_it_fits() -> Message:
            message = await receive()
            if chunk := message.get("body"):
                require_space(self._service.settings.scratch_dir, len(chunk), "the rest of this upload")
            return message

        await self._app(scope, receive_if_it_fits, send)

    async def _read_json(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if len(body := await request.body()) <= _SMALL_JSON_BYTES:
            _check_body(body)
        else:
            async with lanes.BODIES.turn(request):
                await run_in_threadpool(_check_body, body)
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # `curl -d` sends a form's type
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)


def _check_body(body: bytes) -> None:
    try:
        _check_json(json.loads(body or b"null"), (), itertools.count(1))
    except RecursionError:
        raise _too_deep(()) from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not JSON: {error}.") from None


def _check_json(value: Any, path: tuple[str, ...], counter: Iterator[int]) -> None:
    if isinstance(value, str) and UNSTORABLE.search(value):
        param = ".".join(path) or None
        raise InvalidRequestError(f"{param or 'The body'} holds a NUL or half a surrogate pair.", param=param)
    if isinstance(value, dict | list):
        if len(path) >= MAX_JSON_DEPTH:
            raise _too_deep(path)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if next(counter) > MAX_JSON_VALUES:
                raise TooLargeError(f"A JSON body may have at most {MAX_JSON_VALUES} values.")
            _check_json(key, path, counter)
            _check_json(item, (*path, str(key)), counter)


def _too_deep(path: tuple[str, ...]) -> InvalidRequestError:
    return InvalidRequestError(
        f"JSON may nest at most {MAX_JSON_DEPTH} deep.", param=path[0] if path else None
    )


def _limited(app: ASGIApp, limit: int, what: str, slack: int = 0) -> ASGIApp:
    """`app`, for bodies of at most `limit + slack` bytes. Starlette's plain-text 413 is replaced by our JSON one."""

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_413(message: Message) -> None:
            if message.get("status") == 413:
                raise TooLargeError(f"{what} may have at most {limit} bytes.")
            await send(message)

        await RequestBodyLimitMiddleware(app, limit + slack)(scope, receive, send_unless_413)

    return limited
