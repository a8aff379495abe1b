import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from megatune_core.db.tables import Inference
from megatune_core.errors import UnavailableError
from megatune_core.jobs.scheduling import inferences, workers
from megatune_engine.system.machine import Machine
from megatune_worker import inference_runner
from testkit.client import error_of
from testkit.processes import wait_until
from testkit.service import run_service

SETUP = """
import megatune_worker.inference_runner as runner
Child = runner.Child
runner.Child = lambda _, *arguments: Child("tests.worker.test_inference_runner:ramble", *arguments)
runner._SECONDS_AHEAD_OF_A_JOB = runner._SECONDS_AHEAD_OF_A_PROJECT = 1
"""


def ramble(worker, *arguments):
    worker.recv()
    while True:
        worker.send([{"index": 0, "text": "and so on "}])
        time.sleep(0.05)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with run_service(tmp_path_factory.mktemp("chat"), toy=True, workers=0) as service:
        service.add_worker(setup=SETUP).wait_until_ready()
        yield service


def chat(client):
    body = {"model": "toy", "messages": [{"role": "user", "content": "Go on."}]}
    return client.http.post("/v1/chat/completions", json=body)


def wait_until_answering(service):
    wait_until(lambda: service.get("/v1/workers")["data"][0]["status"] == "answering", "the chat to begin")


def test_a_long_chat_shows_on_its_worker_and_gives_way_to_another_project_and_then_to_a_job(service):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(chat, service.new_project())
        wait_until_answering(service)
        second = pool.submit(chat, service.new_project())
        assert "cut short, as another project had waited" in error_of(first.result(), 503)["message"]
        wait_until_answering(service)
        service.train()
        assert "cut short, as a job had waited" in error_of(second.result(), 503)["message"]


def test_a_reply_that_never_begins_gives_way_too():
    preemption = inference_runner._Preemption("one", lambda: (False, {"two": "inf-1"}))
    with mock.patch("time.monotonic", return_value=time.monotonic() + 100) as clock:
        preemption.check()
        clock.return_value += 600
        with pytest.raises(UnavailableError, match="another project had waited 600 seconds"):
            preemption.check()


def test_pieces_wait_in_the_worker_until_the_api_has_collected_the_last_ones(db, monkeypatch):
    """Otherwise a slow client would have the database rewrite an ever longer row."""
    monkeypatch.setattr(inference_runner, "_WRITE_SECONDS", -1)
    with db.write() as session:
        workers.heartbeat(session, "w", "cpu", Machine(None, 0, 1, 1, 1), seconds=600)
        fields = {"kind": "chat", "model": "m", "models": {}, "arguments": {}, "wanted_until": 2**40}
        session.add(Inference(id="chat", project="p", worker_id="w", **fields))
    batches = []

    def collect():
        batches.append([piece["n"] for piece in inferences.collect(db, "chat")[1]])

    def messages():
        for n in range(7):
            if n in (3, 5):
                collect()
            yield [{"n": n}]
        yield {"result": {"done": True}}

    runner = inference_runner.InferenceRunner(SimpleNamespace(db=db), "w", "cpu", threading.Event())
    assert runner._relay(mock.Mock(**{"receive.side_effect": messages()}), "chat", mock.Mock())
    collect()
    assert batches == [[0], [1, 2, 3], [4, 5, 6]]
