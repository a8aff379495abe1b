"""The whole service on one machine: the API in this process, with a broker and a worker as its children."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx

from megatune_cli import subprocesses
from megatune_cli.subprocesses import KeptRunning
from megatune_core import keys
from megatune_core.db import schema
from megatune_core.db.database import Database
from megatune_core.errors import ServiceError
from megatune_core.processes import children
from megatune_core.processes.hang_up import on_hang_up
from megatune_core.processes.logs import configure_logging
from megatune_core.settings import Settings, load_settings

_START_SECONDS = 300


def migrate(data_dir: Path | None = None) -> Database:
    db = Database(load_settings(data_dir))
    schema.migrate(db)
    return db


def serve(
    host: str = "127.0.0.1", port: int = 8000, data_dir: Path | None = None, worker: bool = True
) -> None:
    """Block until SIGTERM, SIGINT or SIGHUP, and then until a running job has saved its checkpoint.

    The API answers meanwhile, since that checkpoint may be waiting for a user to free some space.
    """
    run_api = children.load("megatune_api.server:run_api")
    configure_logging()
    settings = load_settings(data_dir)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    with ExitStack() as stack:
        stack.enter_context(on_hang_up(lambda: signal.raise_signal(signal.SIGTERM)))
        listener = stack.enter_context(_listen(host, port))
        url = _url_of(listener)
        stack.enter_context(_advertising(settings, url))
        if new_key := keys.ensure_local_key(migrate(settings.data_dir), settings):
            print(f"Your API key, also kept in {settings.key_file}:\n\n    {new_key}\n", flush=True)
        elif not settings.api_key:
            print(f"Your API key is in {settings.key_file}", flush=True)
        if data_dir:
            print(f"Other commands find this service with MEGATUNE_DATA_DIR={settings.data_dir}", flush=True)
        if redis := settings.private_redis:
            options = ["--port", "0", "--save", "", "--unixsocketperm", "700", "--logfile", os.devnull]
            command = [redis, "--unixsocket", str(settings.redis_socket), *options]
            stack.enter_context(closing(KeptRunning(command, settings, signal.SIGTERM)))
        workers = []
        if worker:  # its stop signal may come more than once, which is safe with SIGHUP and not with SIGTERM
            command = [sys.executable, "-P", "-m", "megatune_worker"]
            workers.append(stack.enter_context(closing(KeptRunning(command, settings, signal.SIGHUP))))
        print(f"MegaTune's dashboard is at {url}, and its API at {url}/v1", flush=True)
        run_api(settings, listener, lambda: all(each.wind_down() for each in workers))


@contextmanager
def running_service(data_dir: Path | None = None, worker: bool = True) -> Iterator[tuple[str, str]]:
    """The URL and key of the data folder's service: the one that is up, or one that lasts for this block."""
    settings = load_settings(data_dir)
    with ExitStack() as stack:
        process = None
        if settings.local_url() is None:
            # Made here, because `serve` would print a new key into the log.
            keys.ensure_local_key(migrate(settings.data_dir), settings)
            output = stack.enter_context((settings.data_dir / "service.log").open("w"))
            command = [sys.executable, "-P", "-m", __name__, *(["--worker"] if worker else [])]
            process = subprocesses.start(command, settings, signal.SIGHUP, output.fileno())
            stack.callback(process.wait)
            stack.callback(process.send_signal, signal.SIGHUP)
        url = _wait_until_ready(settings, process)
        if (key := settings.client_key()) is None:
            raise ServiceError(f"The service at {url} has its own MEGATUNE_API_KEY. Set the same one here.")
        yield url, key


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise ServiceError(f"Cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _advertising(settings: Settings, url: str) -> Iterator[None]:
    """Write the URL where other commands find it. A second service on the folder needs a MEGATUNE_BROKER_URL."""
    with settings.address_file.open("a") as file:
        for _ in range(10):  # a reader holds the lock for an instant
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.truncate(0)
                print(url, end="", file=file, flush=True)
                break
            time.sleep(0.02)
        else:
            if settings.broker_url is None:
                raise ServiceError(
                    f"MegaTune is already running on {settings.data_dir}, at {settings.local_url()}."
                )
        yield


def _wait_until_ready(settings: Settings, process: subprocess.Popen[bytes] | None) -> str:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline and (process is None or process.poll() is None):
        with suppress(httpx.TransportError):
            if (url := settings.local_url()) and httpx.get(f"{url}/healthz", trust_env=False).is_success:
                return url
        time.sleep(0.1)
    raise ServiceError(f"The service did not start. Its log is {settings.data_dir / 'service.log'}.")


if __name__ == "__main__":
    serve(port=0, worker="--worker" in sys.argv)
