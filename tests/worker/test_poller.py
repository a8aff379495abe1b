"""With the broker away, a worker finds waiting work in the database."""

import signal

import pytest

from testkit.client import JOBS
from testkit.processes import wait_until
from testkit.servers import active_tasks, run_redis
from testkit.service import run_service


@pytest.fixture
def broker(tmp_path):
    with run_redis(tmp_path) as server:
        yield server


@pytest.fixture
def service(tmp_path, broker):
    with run_service(tmp_path, toy=True, broker_url=broker.url) as service:
        yield service


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_jobs_run_one_at_a_time_and_sigterm_saves_while_the_broker_is_away(service, broker, fault):
    broker.send(fault)
    first, second = service.submit(script={"hold_at": 1}), service.submit(script={"hold_at": 2})
    service.wait_for(first, "running", step=1)
    assert service.job(second)["queue_position"] == 1
    service.post(f"{JOBS}/{first}/cancel")
    service.wait_for(second, "running", step=2)

    assert service.workers[0].stop(signal.SIGTERM) == 0
    assert service.job(second)["status"] == "queued"
    assert [checkpoint["step_number"] for checkpoint in service.checkpoints(second)] == [2]


def test_a_job_found_in_the_database_is_an_active_task_once_the_broker_is_back(service, broker):
    broker.stop()
    first = service.submit(script={"hold_at": 1})
    node = f"celery@{service.wait_for(first, 'running', step=1)['worker_id']}"
    broker.start().wait_until_ready()
    second = service.submit()

    tasks = wait_until(lambda: active_tasks(broker.url).get(node), "the worker to reconnect")
    assert [task["id"] for task in tasks] == [first]
    assert service.job(second)["status"] == "queued"
    service.post(f"{JOBS}/{first}/cancel")
    service.wait_for(second, "succeeded")


def test_a_worker_that_starts_without_a_broker_answers_chat_requests(tmp_path, broker, tiny_model_folder):
    broker.stop()
    with run_service(tmp_path, broker_url=broker.url, models_dir=tiny_model_folder.parent) as service:
        body = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        assert service.post("/v1/chat/completions", body)["choices"][0]["message"]["role"] == "assistant"


def test_a_damaged_sqlite_broker_stops_neither_the_worker_nor_its_jobs(tmp_path):
    file = tmp_path / "broker.db"
    with run_service(tmp_path, toy=True, broker_url=f"sqla+sqlite:///{file}") as service:
        first = service.submit(script={"hold_at": 1})
        service.wait_for(first, "running", step=1)
        file.write_bytes(b"not a database" * 1000)
        service.post(f"{JOBS}/{first}/cancel")
        log = service.workers[0].log
        wait_until(lambda: "file is not a database" in log.read_text(), "the worker to notice")
        assert service.train()["status"] == "succeeded"
        assert service.workers[0].stop(signal.SIGTERM) == 0
