import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.client import error_of
from testkit.processes import wait_until
from testkit.servers import run_service

SETUP = """
import megatune_worker.inference_runner as runner
Child = runner.Child
runner.Child = lambda _, *arguments: Child("tests.worker.test_inference_runner:ramble", *arguments)
runner._SECONDS_AHEAD_OF_A_JOB = runner._SECONDS_AHEAD_OF_A_PROJECT = 1
"""


def ramble(worker, sources, device):
    worker.recv()
    while True:
        worker.send(("and so on ", ""))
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
