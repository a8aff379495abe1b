"""Costly requests, on the real engine: they end with their client or their object, and take turns by project."""

import gzip
import signal
import socket
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from megatune_api import lanes
from megatune_core.db.tables import File
from testkit.client import JOBS, chat_rows, error_of, jsonl
from testkit.greed import GRADERS, fuzzy, multi
from testkit.processes import is_alive, wait_until
from testkit.service import PATIENT_CHECKS, run_service

# Two million rows: checking them takes most of a minute, and previewing them far longer.
HUGE = gzip.compress(jsonl(chat_rows(1000))) * 2000


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny_model_folder):
    settings = {
        "models_dir": tiny_model_folder.parent,
        "allow_python_graders": True,
        "api_setup": PATIENT_CHECKS,
        "fresh_children": True,
    }
    with run_service(
        tmp_path_factory.mktemp("lanes"), workers=0, environment={"HF_HUB_OFFLINE": "1"}, **settings
    ) as service:
        yield service


def forks_of(service):
    """Only the processes that do a request's work run at a lower priority than the API."""
    found, usual = [], psutil.Process(service.api.pid).nice()
    for process in service.api.descendants():
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.nice() > usual and is_alive(process) else []
    return found


def wait_for_forks(service, count, seconds=30):
    wait_until(lambda: len(forks_of(service)) == count, lambda: f"{count}: {forks_of(service)}", seconds)


@contextmanager
def pending(client, path, body):
    """A request whose client goes away at the end of the block."""
    request = client.http.build_request("POST", path, json=body)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection((request.url.host, request.url.port)) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + request.content)
        yield connection.makefile()


def huge_job(service, client):
    file_id = client.upload(HUGE, "huge.jsonl.gz")["id"]
    with service.db.write() as session:  # so that the only fork is the one under test
        session.get_one(File, file_id).status = "processed"
    wait_for_forks(service, 0)
    return {"model": "tiny", "training_file": file_id}


def test_a_preview_holds_up_no_other_project_and_ends_with_its_client(service):
    greedy, other = service.new_project(), service.new_project()
    body = huge_job(service, greedy)
    with pending(greedy, f"{JOBS}/preview", body), pending(greedy, f"{JOBS}/preview", body):
        wait_until(lambda: forks_of(service), "the preview to begin")
        assert other.post(f"{JOBS}/preview", other.job_body("tiny"))["examples"] == 4
        wait_for_forks(service, 1)
    wait_for_forks(service, 0)
    assert greedy.post(f"{JOBS}/preview", greedy.job_body("tiny"))["examples"] == 4


def test_a_preview_ends_when_its_file_is_deleted(service):
    client = service.new_project()
    body = huge_job(service, client)
    with pending(client, f"{JOBS}/preview", body) as answer:
        wait_until(lambda: forks_of(service), "the preview to begin")
        client.delete(f"/v1/files/{body['training_file']}")
        assert answer.readline().startswith("HTTP/1.1 400")
    wait_for_forks(service, 0)


def test_a_check_holds_up_no_other_project_and_ends_when_its_file_is_deleted(service):
    greedy, other = service.new_project(), service.new_project()
    huge = [greedy.upload(HUGE, "huge.jsonl.gz")["id"] for _ in range(2)]
    small = other.upload(gzip.compress(jsonl(chat_rows())), "small.jsonl.gz")["id"]
    wait_until(lambda: other.get(f"/v1/files/{small}")["status"] == "processed", "the small file's check")
    wait_for_forks(service, 1)
    for file_id in reversed(huge):
        assert greedy.get(f"/v1/files/{file_id}")["status"] == "uploaded"
        greedy.delete(f"/v1/files/{file_id}")
    wait_for_forks(service, 0, seconds=10)


def test_a_grader_trial_holds_up_no_other_project_and_ends_with_its_client(service):
    greedy, other = service.new_project(), service.new_project()
    source = "import time\ndef grade(sample, item): time.sleep(1000)"
    endless = {"grader": {"type": "python", "source": source}, "model_sample": "a"}
    with ExitStack() as stack:
        for _ in range(2 * lanes.GRADERS.in_all):
            stack.enter_context(pending(greedy, GRADERS, endless))
        wait_until(lambda: forks_of(service), "a trial to begin")
        assert other.post(GRADERS, multi(2, "a + a1"), timeout=20)["reward"] == 2
    wait_for_forks(service, 0, seconds=10)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (multi(2000, "a"), "has 2,000 parts, and the limit is 100"),
        (multi(1, "a" + "|a" * 990), "not allowed"),
    ],
)
def test_a_grader_past_a_limit_is_refused(service, body, cause):
    assert cause in error_of(service.http.post(GRADERS, json=body), 400)["message"]


def test_repeated_variables_fail_the_trial_with_the_limit(service):
    assert "limit" in service.post(GRADERS, fuzzy(200, 3000))["metadata"]["error"]


@pytest.mark.parametrize(
    ("settings", "param"),
    [
        ({"lora": {"target_modules": ["no_such_proj"]}}, "lora.target_modules"),
        ({"max_seq_len": 4096}, "max_seq_len"),
        ({"n_epochs": 2**31 - 1, "batch_size": 1}, "n_epochs"),
    ],
)
def test_what_the_model_rules_out_is_refused_before_the_job_queues(service, settings, param):
    client = service.new_project()
    answer = client.http.post(JOBS, json=client.job_body("tiny", **settings))
    assert error_of(answer, 400)["param"] == f"method.supervised.hyperparameters.{param}"
    assert client.get(JOBS)["data"] == []


def test_a_project_has_a_limit_of_open_streams_which_others_do_not_share(service):
    def opener(client):
        request = client.http.build_request("GET", f"{JOBS}/{client.submit('tiny')}/stream")
        return lambda: client.http.send(request, stream=True)

    greedy, other = opener(service.new_project()), opener(service.new_project())
    answers = [greedy() for _ in range(lanes.STREAMS.per_project + 1)] + [other()]
    assert [answer.status_code for answer in answers[-3:]] == [200, 429, 200]
    for answer in answers:
        answer.close()
    wait_until(lambda: greedy().is_success, "the closed streams' places")


def test_a_preview_does_not_hold_up_a_shutdown(service):
    client = service.new_project()
    with pending(client, f"{JOBS}/preview", huge_job(service, client)) as answer:
        wait_until(lambda: forks_of(service), "the preview to begin")
        family = service.api.descendants()
        assert service.api.stop(signal.SIGTERM) == 0
        assert answer.readline().startswith("HTTP/1.1 503")
    wait_until(lambda: not any(map(is_alive, family)), "its processes to end")
    service.api.start().wait_until_ready()
