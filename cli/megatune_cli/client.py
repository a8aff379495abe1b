"""The HTTP API, with its failures turned into the command line's own."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from megatune_cli.errors import (
    CommandError,
    ConnectionLostError,
    InputError,
    NoWorkerError,
    ServiceAccessError,
)

Json = dict[str, Any]

JOBS, EVALUATIONS, EXPORTS = "/fine_tuning/jobs", "/evaluations", "/fine_tuning/exports"
_PAGE_SIZE = 100
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
# Previews and chat replies wait for a model, so only connecting has a short deadline.
_TIMEOUT = httpx.Timeout(3600, connect=10)
_WORKER_START_SECONDS = 60  # an embedded service answers some seconds before its worker has started


def without_nulls(fields: Json) -> Json:
    """What the user did not give is left out of a request, so that the service's default applies."""
    return {name: value for name, value in fields.items() if value is not None}


def escaped(name: str) -> str:
    """`name` as one segment of a URL path. An empty one, or only dots, would reach another route."""
    if not name.strip("."):
        raise InputError(f"{name!r} is not an id.")
    return quote(name, safe="", errors="replace")


class Kind(NamedTuple):
    """A kind of queued work. In this package "job" also covers evaluations and exports, which run as jobs do."""

    noun: str
    command: str  # the group of commands for it
    path: str


KINDS = {  # by the start of an id
    "ftjob": Kind("job", "jobs", JOBS),
    "eval": Kind("evaluation", "evals", EVALUATIONS),
    "ftexport": Kind("export", "exports", EXPORTS),
}


def kind_of(job_id: str) -> Kind:
    return KINDS.get(job_id.partition("-")[0], KINDS["ftjob"])


def job_path(job_id: str, *rest: str) -> str:
    """The route of a job, an evaluation or an export."""
    return "/".join([kind_of(job_id).path, escaped(job_id), *rest])


def checkpoint_path(checkpoint_id: str, *rest: str) -> str:
    return "/".join(["/fine_tuning/checkpoints", escaped(checkpoint_id), *map(quote, rest)])


class Client:
    """Paths are relative to `/v1`. An `embedded` service was started for this command, and ends with it."""

    def __init__(self, url: str, api_key: str, *, embedded: bool = False) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.embedded = embedded
        self._http = httpx.Client(
            base_url=f"{self.url}/v1",
            headers={"Authorization": f"Bearer {api_key}"},
            timeout=_TIMEOUT,
            trust_env=httpx.URL(url).host not in _LOOPBACK,  # an HTTP_PROXY cannot reach our loopback
        )

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, **params: Any) -> Json:
        return self._call("GET", path, params=without_nulls(params))

    def post(self, path: str, body: Json | None = None, **options: Any) -> Json:
        return self._call("POST", path, body=body, **options)

    def delete(self, path: str) -> Json:
        return self._call("DELETE", path)

    def items(self, path: str, **params: Any) -> Iterator[Json]:
        """Every item of a list, newest first, fetching each page only when it is reached."""
        after = None
        while True:
            page = self.get(path, limit=_PAGE_SIZE, after=after, **params)
            yield from page["data"]
            if not page.get("has_more"):
                return
            after = page["data"][-1]["id"]

    @contextmanager
    def stream(
        self, method: str, path: str, body: Json | None = None, **options: Any
    ) -> Iterator[httpx.Response]:
        if body is not None:
            # Not `json=`, which raises on a NaN or a stray byte: let the service name the field.
            options |= {"content": json.dumps(body), "headers": {"Content-Type": "application/json"}}
        until_a_worker_starts = Retrying(
            retry=retry_if_exception_type(NoWorkerError),
            stop=stop_after_delay(_WORKER_START_SECONDS if self.embedded else 0),
            wait=wait_fixed(0.25),
            reraise=True,
        )
        try:
            with closing(until_a_worker_starts(self._send, method, path, options)) as response:
                yield response
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            raise ConnectionLostError(f"No answer from {self.url}: {cause}") from error

    def _send(self, method: str, path: str, options: dict[str, Any]) -> httpx.Response:
        """A successful response, whose body is still to be read."""
        response = self._http.send(self._http.build_request(method, path, **options), stream=True)
        if response.is_success:
            return response
        with closing(response):
            response.read()
        raise self._error_of(response)

    def _call(self, method: str, path: str, **options: Any) -> Json:
        with self.stream(method, path, **options) as response:
            response.read()
            try:
                return response.json()
            except ValueError:
                raise ServiceAccessError(f"{self.url} does not answer as MegaTune does.") from None

    def _error_of(self, response: httpx.Response) -> CommandError:
        status = response.status_code
        try:
            error = response.json()["error"]
            message, code = error["message"], error["code"]
        except (ValueError, KeyError, TypeError):
            # Not MegaTune's reply: it is from a proxy whose service is down, or another program on that port.
            kind = ConnectionLostError if response.is_server_error else ServiceAccessError
            return kind(f"{self.url} answered {status} {response.reason_phrase}. Is MegaTune there?")
        if status == httpx.codes.UNAUTHORIZED:
            return ServiceAccessError(f"{self.url} refused the API key. Check MEGATUNE_API_KEY.")
        if code == "unavailable":  # the service is there, but its database is not
            return ConnectionLostError(message)
        if code == "no_worker":
            return NoWorkerError(message)
        if status in (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.SERVICE_UNAVAILABLE):
            return ServiceAccessError(message)
        return InputError(message) if response.is_client_error else CommandError(message)
