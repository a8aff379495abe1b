"""A loopback server that stands for a webhook's receiver, or for a tracker that is in trouble."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from testkit.loopback import serving
from testkit.processes import wait_until


@dataclass
class Call:
    path: str
    headers: dict
    body: bytes

    @property
    def event(self):
        return json.loads(self.body)


class Receiver(ThreadingHTTPServer):
    """`answer` is a status, or a function of the request's handler that writes what it likes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/hook"
        self.answer = 200
        self.calls = []
        self.released = threading.Event()

    def wait_for(self, count):
        wait_until(lambda: len(self.calls) >= count, lambda: f"{count} calls, and got {self.calls}")
        return self.calls


class _Handler(BaseHTTPRequestHandler):
    def handle_call(self):
        answer = self.server.answer
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.calls.append(Call(self.path, dict(self.headers), body))
        with suppress(ConnectionError):
            self.reply(answer) if isinstance(answer, int) else answer(self)

    do_GET = do_POST = handle_call  # noqa: N815

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def hang(handler):
    """An `answer` that comes only once the receiver is `released`."""
    handler.server.released.wait()
    handler.reply(200)


@contextmanager
def run_receiver():
    with serving(Receiver()) as receiver:
        try:
            yield receiver
        finally:
            receiver.released.set()
