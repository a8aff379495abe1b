"""Chat requests to one of the operator's servers. No error from here holds the server's address or its key."""

import json
import os
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import anyio
import httpx2
import tenacity

from megatune_engine.graders.judges.base import JudgeError
from megatune_engine.spec import JudgeServer

CONCURRENCY = 32
_CONNECT_SECONDS = 10
_RETRYING_SECONDS = 600  # after that, no new try begins
_BACKOFF = tenacity.wait_exponential(max=30) + tenacity.wait_random(0, 1)
_LONGEST_PAUSE = 60  # that Retry-After can ask for
_TRANSIENT_STATUSES = {408, 409, 429, *range(500, 600)}
_EXPLAINED_STATUSES = {400, 413, 422}  # the request is at fault, so its sender needs the server's reason
_ADVICE = {
    401: "The operator should check its key.",
    403: "The operator should check its key.",
    404: "The operator should check its base_url and model in MEGATUNE_JUDGES.",
}
_ADDRESS = re.compile(r"\w+://\S+|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?")


class ServerError(Exception):
    """Its text completes a sentence that begins with the judge's name. If it `is_transient`, a retry may succeed."""

    def __init__(self, message: str, *, is_transient: bool, retry_after: float = 0) -> None:
        super().__init__(message)
        self.is_transient, self.retry_after = is_transient, retry_after


class ChatClient:
    """Its connections belong to one event loop."""

    def __init__(self, name: str, server: JudgeServer, tries: int, seconds_per_try: float) -> None:
        self._server, self._tries, self._seconds = server, tries, seconds_per_try
        self._key = os.environ.get(server.api_key_env, "").strip() if server.api_key_env else ""
        if server.api_key_env and not self._key:
            raise JudgeError(
                f"The key of the judge {name} is not set on this machine. The operator should set the variable "
                "that its api_key_env names.",
                param="grader.model",
            )
        authorization = {"authorization": f"Bearer {self._key}"} if self._key else {}
        self.http = httpx2.AsyncClient(
            base_url=server.base_url,
            headers={"content-type": "application/json", **authorization},
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        )

    async def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        """A completion whose first choice has a message. Raises ServerError."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, ServerError) and error.is_transient
            ),
            wait=_pause,
            stop=tenacity.stop_after_attempt(self._tries) | tenacity.stop_before_delay(_RETRYING_SECONDS),
            reraise=True,
        )
        return await retrying(self._try, json.dumps({"model": self._server.model, **request}))

    async def _try(self, body: str) -> dict[str, Any]:
        try:
            with anyio.fail_after(self._seconds):  # the client's own timeouts start again with each byte
                response = await self.http.post("chat/completions", content=body)
        except TimeoutError:
            raise ServerError(f"did not answer in {self._seconds:g} seconds.", is_transient=True) from None
        except httpx2.RequestError as error:  # its message may hold the address
            raise ServerError(f"could not be reached ({type(error).__name__}).", is_transient=True) from None
        if not response.is_success:
            raise self._refusal(response)
        match completion := _json_of(response):
            case {"choices": [{"message": dict()}, *_]}:
                return completion
        raise ServerError("answered with something other than a chat completion.", is_transient=False)

    def _refusal(self, response: httpx2.Response) -> ServerError:
        """Only `_EXPLAINED_STATUSES` pass on the server's reason. With others, it may quote a part of the key."""
        status = response.status_code
        detail = self._reason(response) if status in _EXPLAINED_STATUSES else _ADVICE.get(status, "")
        return ServerError(
            f"answered {status}. {detail}".strip(),
            is_transient=status in _TRANSIENT_STATUSES,
            retry_after=_seconds_in(response.headers.get("retry-after", "")),
        )

    def _reason(self, response: httpx2.Response) -> str:
        match _json_of(response):
            case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
                text = _ADDRESS.sub("***", text)
                for secret in filter(None, (self._key, self.http.base_url.host)):
                    text = text.replace(secret, "***")
                return f"It said: {' '.join(text.split())[:300]}"
        return ""


def _json_of(response: httpx2.Response) -> Any:
    try:
        return response.json()
    except (ValueError, RecursionError):
        return None


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, ServerError)
    return max(_BACKOFF(state), min(error.retry_after, _LONGEST_PAUSE))


def _seconds_in(retry_after: str) -> float:
    """The header holds a number of seconds, or a date."""
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
