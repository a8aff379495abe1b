"""A loopback server that stands for a webhook's receiver, or for a tracker that is in trouble."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import ThreadingHTTPServer

from testkit.loopback import QuietHandler, serving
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


class _Handler(QuietHandler):
    def respond(self):
        answer = self.server.answer
        self.server.calls.append(Call(self.path, dict(self.headers), self.read_body()))
        with suppress(ConnectionError):
            if isinstance(answer, int):
                self.reply(answer)
            else:
                answer(self)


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
