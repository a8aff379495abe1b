import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text, update

from megatune_core import housekeeping
from megatune_core.db.integration_tables import Delivery, TrackerRun, Webhook
from megatune_core.db.tables import Kind
from megatune_core.integrations.senders import Senders
from megatune_core.integrations.webhooks import deliveries, endpoints, sending
from megatune_core.jobs import actions
from megatune_core.jobs.scheduling import lifecycle
from megatune_core.jobs.scheduling.announcements import EVENT_TYPES
from testkit.processes import wait_until
from testkit.receivers import hang, run_receiver
from tests.core.integrations.job_rows import WANDB, JobRow, rows, skip_the_wait

DAY = 24 * 3600


def subscribe(service, url, *statuses, project="p"):
    event_types = [EVENT_TYPES[status] for status in statuses or EVENT_TYPES]
    return endpoints.create(service, project, "test", url, event_types)


def send_due(service):
    for delivery_id in deliveries.due(service).values():
        deliveries.attempt(service, delivery_id)
    return rows(service, Delivery)


def send_one(service, url):
    subscribe(service, url)
    JobRow(service).move("cancelled")
    (delivery,) = send_due(service)
    return delivery


def test_only_the_end_of_a_training_job_is_stored_and_only_for_who_asked(service_on_each, receiver):
    service = service_on_each
    everything, failures = subscribe(service, receiver.url), subscribe(service, receiver.url, "failed")
    subscribe(service, receiver.url, project="other")
    for kind in (Kind.EVALUATION, Kind.EXPORT):
        JobRow(service, WANDB, kind=kind).move("running", "succeeded")
    job = JobRow(service).move(
        "running", "paused", "queued", "running", "failed", "queued", "running", "succeeded"
    )
    stored = rows(service, Delivery)
    assert sorted((each.webhook_id, each.event_type, each.job_id) for each in stored) == [
        (everything.id, "fine_tuning.job.failed", job.id),
        (everything.id, "fine_tuning.job.succeeded", job.id),
        (failures.id, "fine_tuning.job.failed", job.id),
    ]
    assert len({each.event_id for each in stored}) == 2
    assert rows(service, TrackerRun) == []


def test_a_change_that_is_rolled_back_is_not_announced(service, receiver):
    subscribe(service, receiver.url)
    with JobRow(service).locked() as (session, job):
        lifecycle.cancel(session, job)
        session.flush()
        session.rollback()
    assert rows(service, Delivery) == []


def test_a_job_can_end_while_its_endpoint_is_being_deleted(new_service, postgresql, receiver):
    service = new_service(database_url=postgresql.new_database())
    endpoint, job = subscribe(service, receiver.url), JobRow(service)

    def is_waiting():
        with service.db.read() as session:
            return session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    with ThreadPoolExecutor() as pool, service.db.write() as session:
        session.delete(session.get(Webhook, endpoint.id))
        session.flush()
        ending = pool.submit(job.move, "cancelled")
        wait_until(is_waiting, "the job's transaction to wait")
    ending.result()
    assert rows(service, Delivery) == []


def test_an_event_outlives_its_job(service, receiver):
    subscribe(service, receiver.url)
    job = JobRow(service).move("cancelled")
    actions.delete(service, "p", job.id)
    send_due(service)
    assert [call.event["data"] for call in receiver.calls] == [{"id": job.id}]


def test_retries_back_off_and_repeat_the_same_event(service_on_each, receiver):
    service, receiver.answer = service_on_each, 503
    delivery = send_one(service, receiver.url)
    pauses = []
    for _ in range(3):
        assert (delivery.status, delivery.error) == (
            "pending",
            "The receiver answered 503 Service Unavailable.",
        )
        assert deliveries.due(service) == {}
        pauses.append(delivery.deferred_until - delivery.attempted_at)
        skip_the_wait(service, Delivery)
        (delivery,) = send_due(service)
    assert pauses == pytest.approx([15, 30, 60], abs=7)

    receiver.answer = 204
    skip_the_wait(service, Delivery)
    (delivery,) = send_due(service)
    assert (delivery.status, delivery.status_code, delivery.error) == ("delivered", 204, None)
    send_due(service)
    assert len(receiver.calls) == 5
    assert {(call.headers["webhook-id"], call.body) for call in receiver.calls} == {
        (delivery.id, receiver.calls[0].body)
    }


def test_of_several_processes_one_sends_and_another_takes_over_if_it_freezes(service_on_each, receiver):
    service, receiver.answer = service_on_each, hang
    subscribe(service, receiver.url)
    JobRow(service).move("cancelled")
    (delivery_id,) = deliveries.due(service).values()
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(deliveries.attempt, service, delivery_id) for _ in range(4)]
        wait_until(lambda: sum(each.done() for each in attempts) == 3, "the others to stand back")
        assert len(receiver.wait_for(1)) == 1
        receiver.answer = 200
        skip_the_wait(service, Delivery)
        send_due(service)
        receiver.released.set()
    assert [each.result() for each in attempts] == [None] * 4
    assert (len(receiver.calls), rows(service, Delivery)[0].status) == (2, "delivered")


def test_a_delivery_is_given_up_after_three_days_and_removed_a_week_later(service_on_each, receiver):
    service, receiver.answer = service_on_each, 404
    send_one(service, receiver.url)
    skip_the_wait(service, Delivery, created_at=time.time() - 3 * DAY - 1)
    assert [each.status for each in send_due(service)] == ["failed"]
    assert deliveries.due(service) == {}

    JobRow(service).move("cancelled")
    for days, left in ((6, ["failed", "pending"]), (8, ["pending"])):
        skip_the_wait(service, Delivery, attempted_at=time.time() - days * DAY)
        housekeeping.expire(service)
        assert [each.status for each in rows(service, Delivery)] == left


def test_an_old_secret_signs_for_a_day_and_is_then_forgotten(service, receiver):
    endpoints.rotate_secret(service, "p", subscribe(service, receiver.url).id, keep_old=True)
    housekeeping.expire(service)
    assert len(endpoints.active_secrets(*rows(service, Webhook))) == 2
    with service.db.write() as session:
        session.execute(update(Webhook).values(old_secret_expires_at=Webhook.old_secret_expires_at - DAY))
    assert len(endpoints.active_secrets(*rows(service, Webhook))) == 1
    housekeeping.expire(service)
    assert rows(service, Webhook)[0].old_secret is None


def test_a_host_that_has_left_the_list_is_not_called(new_service, receiver):
    service = new_service()
    subscribe(service, receiver.url)
    JobRow(service).move("cancelled")
    (delivery,) = send_due(new_service(webhook_hosts="localhost"))
    assert f"{receiver.host} is not in MEGATUNE_WEBHOOK_HOSTS" in delivery.error
    assert (delivery.status, receiver.calls) == ("pending", [])


def test_a_redirect_is_not_followed(service, receiver):
    with run_receiver() as elsewhere:
        receiver.answer = lambda handler: handler.reply(307, location=elsewhere.url)
        assert "307 Temporary Redirect. Redirects are not followed" in send_one(service, receiver.url).error
    assert elsewhere.calls == []


def trickle(start):
    def answer(handler):
        handler.wfile.write(start)
        while not handler.server.released.wait(0.01):
            handler.wfile.write(b"a")

    return answer


@pytest.mark.parametrize(
    ("answer", "seconds", "error"),
    [
        (trickle(b"HTTP/1.1 200 OK\r\nslow: "), 0.5, "127.0.0.1 did not answer within 0.5 seconds."),
        (trickle(b"HTTP/1.1 200 OK\r\nlarge: " + b"a" * 10**6), 60, "127.0.0.1 gave no valid HTTP answer."),
        (trickle(b"HTTP/1.1 200 OK\r\ncontent-length: 99999999999\r\n\r\n"), 60, None),
        (trickle(b"SSH-2.0-private\r\n\r\n"), 60, "127.0.0.1 gave no valid HTTP answer."),
    ],
    ids=["endless headers", "huge headers", "endless body", "another protocol"],
)
def test_no_answer_can_hold_a_delivery(service, receiver, monkeypatch, answer, seconds, error):
    monkeypatch.setattr(sending, "TIMEOUT_SECONDS", seconds)
    receiver.answer = answer
    assert send_one(service, receiver.url).error == error


def test_a_dead_receiver_is_named_but_its_path_is_not_logged(service, caplog):
    with run_receiver() as receiver:
        pass
    assert send_one(service, f"{receiver.url}/s3cret").error == "Cannot reach 127.0.0.1: Connection refused."
    assert "Connection refused" in caplog.text
    assert "s3cret" not in caplog.text


def test_slow_receivers_hold_up_nobody_and_a_stop_sends_what_is_left(service, receiver, monkeypatch):
    monkeypatch.setattr(sending, "TIMEOUT_SECONDS", 600)
    stop = threading.Event()
    with run_receiver() as slow:
        slow.answer = hang
        for url in [slow.url] * 10 + [receiver.url]:
            subscribe(service, url)
        jobs = [JobRow(service).move("cancelled") for _ in range(3)]
        senders = Senders(service, stop)
        assert [call.event["data"]["id"] for call in receiver.wait_for(3)] == [job.id for job in jobs]
        assert len(slow.wait_for(10)) == 10

        stop.set()
        JobRow(service).move("cancelled")
        slow.released.set()
        senders.drain()
        assert [each.status for each in rows(service, Delivery)] == ["delivered"] * 44
