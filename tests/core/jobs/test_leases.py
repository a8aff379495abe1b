from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from megatune_core.db.tables import Event, Job, new_id
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs import leases, lifecycle, workers
from megatune_core.jobs.lifecycle import CRASH_CAP, Status
from megatune_engine.system.machine import Machine


def queue_jobs(db, count=1):
    ids = [new_id("ftjob-") for _ in range(count)]
    with db.write() as session:
        for job_id in ids:
            recipe = {"hyperparameters": {}}
            session.add(
                Job(id=job_id, project="p", recipe=recipe, name=job_id, request_digest="", status="queued")
            )
    return ids


def load(db, job_id):
    with db.read() as session:
        return session.get(Job, job_id)


def test_racing_workers_claim_each_job_once(db):
    ids = queue_jobs(db, 60)

    def drain(worker):
        return [lease.job_id for lease in iter(lambda: leases.claim(db, worker, 60), None)]

    with ThreadPoolExecutor(6) as pool:
        claimed = [job_id for ones in pool.map(drain, "abcdef") for job_id in ones]
    assert sorted(claimed) == sorted(ids)


def test_the_oldest_job_goes_first(db):
    ids = sorted(queue_jobs(db, 3))
    assert [leases.claim(db, "w", 60).job_id for _ in ids] == ids


def test_racing_read_then_write_transactions_lose_nothing(db):
    (job_id,) = queue_jobs(db)

    def count(_):
        with db.write(lock="p") as session:
            session.get(Job, job_id).step += 1

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count, range(90)))
    assert load(db, job_id).step == 90


def test_a_live_lease_is_left_alone(db):
    queue_jobs(db)
    leases.claim(db, "w", 60)
    assert leases.reap(db) == 0


def test_a_stale_attempt_cannot_write(db):
    queue_jobs(db)
    stale = leases.claim(db, "frozen", seconds=-1)
    assert leases.reap(db) == 1
    fresh = leases.claim(db, "other", 60)
    with pytest.raises(leases.LeaseLostError), db.write() as session:
        leases.renew(session, stale)
    with db.write() as session:
        assert leases.renew(session, fresh).worker_id == "other"


def test_a_job_that_keeps_losing_its_worker_fails(db):
    (job_id,) = queue_jobs(db)
    for _ in range(CRASH_CAP):
        assert leases.claim(db, "w", seconds=-1)
        leases.reap(db)
    job = load(db, job_id)
    assert (job.status, job.error["code"]) == ("failed", "worker_lost")


def test_a_pause_outlasts_the_worker_that_was_to_obey_it(db):
    (job_id,) = queue_jobs(db)
    leases.claim(db, "w", seconds=-1)
    with db.write() as session:
        lifecycle.pause(session, session.get(Job, job_id))
    leases.reap(db)
    assert load(db, job_id).status == "paused"


@pytest.mark.parametrize("final", [Status.SUCCEEDED, Status.CANCELLED])
def test_nothing_follows_success_or_cancellation(final):
    for status in Status:
        with pytest.raises(InvalidRequestError, match=f"is {final}"):
            lifecycle.move(None, Job(id="j", status=final), status, "")


def test_what_a_database_would_refuse_is_stored_in_a_safe_form(db):
    (job_id,) = queue_jobs(db)
    with db.write() as session:
        job = session.get(Job, job_id)
        job.trained_tokens = 2**40
        lifecycle.add_event(
            session, job, "a\x00b\ud800", data={"loss": [float("nan")], "k\x00": float("inf")}
        )
    with db.read() as session:
        event = session.scalar(select(Event))
    assert (event.message, event.data) == ("a\ufffdb\ufffd", {"loss": [None], "k\ufffd": None})
    assert load(db, job_id).trained_tokens == 2**40


@pytest.mark.parametrize(("planned", "status"), [(None, "failed"), (50, "failed"), (500, "queued")])
def test_a_job_too_large_for_the_last_worker_waits_only_if_it_has_run_on_a_larger_one(db, planned, status):
    (job_id,) = queue_jobs(db)
    lease = leases.claim(db, "small", 60)
    with db.write() as session:
        workers.announce(session, "small", "cpu", Machine(None, 0, 100, 100, 1), 60)
        job = leases.renew(session, lease)
        job.memory = planned and {"gpu_bytes": 0, "host_bytes": planned}
        leases.pass_on(session, job, "does_not_fit", "It does not fit.", None)
    assert load(db, job_id).status == status
    assert leases.claim(db, "small", 60) is None
    assert bool(leases.claim(db, "large", 60)) == (status == "queued")
