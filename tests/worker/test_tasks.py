"""Jobs as Celery tasks on a real Redis. The workers here never poll the database, so only a message starts one."""

import base64
import json
import signal

import pytest
import redis

from megatune_core import housekeeping
from megatune_core.service import Service
from megatune_core.task_queue import JOB_QUEUE, JOB_TASK, celery_app
from testkit.client import JOBS
from testkit.processes import wait_until
from testkit.servers import active_tasks, run_redis
from testkit.service import run_service

NEVER_POLLS = "import megatune_worker.poller as poller; poller.run_waiting_task = lambda *arguments: None"


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with run_redis(tmp_path_factory.mktemp("redis")) as server, redis.from_url(server.url) as server.client:
        yield server


@pytest.fixture
def service(tmp_path, broker):
    broker.client.flushall()
    with run_service(tmp_path, toy=True, workers=0, broker_url=broker.url) as service:
        yield service


def add_worker(service, **environment):
    return service.add_worker(setup=NEVER_POLLS, **environment).wait_until_ready()


def messages(broker):
    """Oldest first."""
    return [json.loads(message) for message in reversed(broker.client.lrange(JOB_QUEUE, 0, -1))]


def waiting_ids(broker):
    return [message["headers"]["id"] for message in messages(broker)]


def send(service, job_id):
    with celery_app(service.settings) as app:
        app.send_task(JOB_TASK, [job_id], task_id=job_id, queue=JOB_QUEUE)


def hold(service, **script):
    """A job that is training, and goes on until it is stopped."""
    return service.wait_for(service.submit(script={"hold_at": 1, **script}), "running", step=1)["id"]


def test_a_job_waits_in_redis_under_its_id_and_is_an_active_task_while_it_trains(service, broker):
    job_id = service.submit(script={"hold_at": 1})
    message, *_ = wait_until(lambda: messages(broker), "the job's message")
    assert (message["headers"]["task"], message["headers"]["id"]) == (JOB_TASK, job_id)
    assert json.loads(base64.b64decode(message["body"]))[0] == [job_id]

    add_worker(service)
    job = service.wait_for(job_id, "running", step=1)
    (task,) = active_tasks(broker.url)[f"celery@{job['worker_id']}"]
    assert (task["id"], task["name"], task["args"]) == (job_id, JOB_TASK, [job_id])
    assert broker.client.hlen("unacked") == 0  # so Redis will never deliver it again

    service.post(f"{JOBS}/{job_id}/cancel")
    wait_until(lambda: list(active_tasks(broker.url).values()) == [[]], "the task to end")


def test_a_busy_worker_leaves_messages_alone_and_a_lost_one_is_sent_again_once(service, broker):
    add_worker(service)
    first = hold(service)
    waiting = [service.submit(), service.submit()]
    wait_until(lambda: set(waiting) <= set(waiting_ids(broker)), "both messages")

    broker.client.flushall()
    wait_until(lambda: waiting_ids(broker) == waiting, "the reaper to send them again")
    reaper = Service(service.settings)
    for _ in range(3):
        housekeeping.reap(reaper)
    for marker in ("first marker", "second marker"):  # the second follows whatever the reaper has sent
        reaper.queue.send(marker)
        wait_until(lambda marker=marker: marker in waiting_ids(broker), marker)
    assert waiting_ids(broker) == [*waiting, "first marker", "second marker"]

    service.post(f"{JOBS}/{first}/cancel")
    for job_id in waiting:
        service.wait_for(job_id, "succeeded")


def test_late_and_repeated_messages_start_nothing(service, broker):
    finished, cancelled, paused = service.submit(), service.submit(), service.submit()
    service.post(f"{JOBS}/{cancelled}/cancel")
    service.post(f"{JOBS}/{paused}/pause")
    for _ in range(2):
        add_worker(service)
    service.wait_for(finished, "succeeded")
    running = hold(service)

    for job_id in 3 * [finished, cancelled, paused, running, "ftjob-deleted"]:
        send(service, job_id)
    service.train()  # its message comes after them all
    starts = [service.messages(each).count("Started on") for each in (finished, cancelled, paused, running)]
    assert starts == [1, 0, 0, 1]
    assert service.job(running)["status"] == "running"


def test_the_oldest_job_starts_first_though_its_message_is_last(service, broker):
    ids = [service.submit() for _ in range(3)]
    wait_until(lambda: set(waiting_ids(broker)) == set(ids), "the messages")
    service.api.stop()  # no reaper replaces a message that the worker drops
    broker.client.flushall()
    for job_id in reversed(ids):
        send(service, job_id)

    log = add_worker(service).log
    wait_until(lambda: log.read_text().count("has succeeded") == 3, log.read_text)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [line["job_id"] for line in lines if line.get("status") == "running"] == ids


def test_a_worker_that_is_too_small_passes_the_message_on(service, broker):
    add_worker(service)
    large = add_worker(service, LARGE_GPU="yes")
    with service.db.write():  # so that it does not freeze with the database's lock in hand
        large.send(signal.SIGSTOP)
    broker.client.client_kill_filter(_type="normal", skipme=True)  # or its pending read could get the message
    job_id = service.submit(script={"needs": "LARGE_GPU"})
    wait_until(lambda: "Too large for" in service.messages(job_id), "the small worker to try")
    service.api.stop()  # no reaper replaces a message that the worker drops
    large.send(signal.SIGCONT)
    wait_until(lambda: "has succeeded" in large.log.read_text(), large.log.read_text)


def test_a_message_alone_starts_a_job_on_the_sqlite_broker(tmp_path):
    url = f"sqla+sqlite:///{tmp_path}/broker.db"
    with run_service(tmp_path, toy=True, workers=0, broker_url=url) as service:
        add_worker(service)
        assert [service.train()["status"] for _ in range(2)] == ["succeeded"] * 2
