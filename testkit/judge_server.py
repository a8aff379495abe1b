"""A loopback stand-in for the OpenAI-compatible server of a judge."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer

from testkit.loopback import QuietHandler, serving

KEY = "key-of-the-judge"


def completion(content, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 30, "completion_tokens": 4}}, {}


def result(value):
    return completion(json.dumps({"result": value}))


def refusal(status, message="No.", **headers):
    return status, {"error": {"message": message}}, headers


class JudgeStandIn(ThreadingHTTPServer):
    """`answer` takes the first paragraph of a request's last message, and gives a status, a body and headers."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer = lambda text: result(0.5)
        self.requests = []
        self.released = threading.Event()  # an `answer` that is to hang waits for it

    def setting(self, api_key_env="JUDGE_KEY"):
        return {"base_url": self.url, "model": "served", "api_key_env": api_key_env}


class _Handler(QuietHandler):
    def respond(self):
        request = json.loads(self.read_body())
        self.server.requests.append(request)
        if self.headers["authorization"] != f"Bearer {KEY}":
            status, body, headers = refusal(401, f"Incorrect key: {self.headers['authorization']}")
        elif (self.path, request["model"]) != ("/v1/chat/completions", "served"):
            status, body, headers = refusal(404, f"There is no such model at {self.server.url}.")
        else:
            status, body, headers = self.server.answer(request["messages"][-1]["content"].split("\n\n")[0])
        with suppress(ConnectionError):
            self.reply(status, json.dumps(body).encode(), **headers)


@contextmanager
def run_judge_server():
    with serving(JudgeStandIn()) as server:
        try:
            yield server
        finally:
            server.released.set()
