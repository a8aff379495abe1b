"""Choosing the service that a command talks to."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx

from megatune_cli.client import Client
from megatune_cli.display.console import err, note
from megatune_cli.errors import InputError, ServiceAccessError


@contextmanager
def connect(*, worker: bool = False, reuse: bool = False) -> Iterator[Client]:
    """A client of MEGATUNE_URL, or else of the service on this data folder, which is started if there is none.

    A service that a command started stops when that command ends, even if another is using it. So a command that
    needs a `worker` waits for that end and starts its own, unless it sets `reuse`. Other commands use it meanwhile.
    """
    from megatune_core.settings import read_settings  # pydantic is slow to import, and --help needs none

    settings = read_settings()
    with ExitStack() as stack:
        url = settings.url or (settings.local_url() if reuse or not worker else None)
        if url is None:
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(_file_lock(settings.data_dir / "command.lock"))
            url = settings.local_url()
        if url:
            stack.close()  # only a command that starts a service holds the lock
            client = Client(_checked_url(url), _checked_key(url, settings.client_key()))
        else:
            with err.status("Starting the service"):
                from megatune_cli.embedded import running_service

                url, key = stack.enter_context(running_service(worker=worker))
            client = Client(url, key, embedded=True)
        yield stack.enter_context(closing(client))


@contextmanager
def _file_lock(lock: Path) -> Iterator[None]:
    with lock.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note("Waiting for another megatune command to end. With `megatune serve` running, none waits.")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _checked_url(url: str) -> str:
    try:
        if httpx.URL(url).scheme in ("http", "https") and httpx.URL(url).host:
            return url
    except httpx.InvalidURL:
        pass
    raise InputError(f"MEGATUNE_URL must look like http://host:8000, not {url!r}.")


def _checked_key(url: str, key: str | None) -> str:
    if not key:
        raise ServiceAccessError(f"{url} needs an API key. Put it in MEGATUNE_API_KEY.")
    if not (key.isascii() and key.strip().isprintable()):
        raise InputError("MEGATUNE_API_KEY holds a character that no key has. Copy it again.")
    return key.strip()
