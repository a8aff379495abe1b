from concurrent.futures import ThreadPoolExecutor

import pytest

from megatune_core.db.tables import CapacityFailure, Job, Worker
from megatune_core.jobs.scheduling import leases, lifecycle, workers
from megatune_core.jobs.scheduling.lifecycle import CRASH_CAP
from megatune_engine.system.machine import Machine
from tests.core.queued_jobs import load, queue_jobs


def claim_next(db, worker_id, seconds):
    """None once no job is left for the worker."""
    while True:
        with db.read() as session:
            job_id = leases.next_job_id(session, worker_id)
        if job_id is None:
            return None
        if lease := leases.claim(db, job_id, worker_id, seconds):
            return lease


def test_racing_workers_claim_each_job_once(db):
    ids = queue_jobs(db, 60)

    def drain(worker):
        return [lease.job_id for lease in iter(lambda: claim_next(db, worker, 60), None)]

    with ThreadPoolExecutor(6) as pool:
        claimed = [job_id for ones in pool.map(drain, "abcdef") for job_id in ones]
    assert sorted(claimed) == sorted(ids)


def test_the_oldest_job_goes_first(db):
    ids = sorted(queue_jobs(db, 3))
    assert leases.claim(db, ids[1], "w", 60) is None
    assert [claim_next(db, "w", 60).job_id for _ in ids] == ids


def test_a_live_lease_is_left_alone(db):
    (job_id,) = queue_jobs(db)
    claim_next(db, "w", 60)
    leases.reap(db)
    assert load(db, job_id).status == "running"


def test_a_stale_attempt_cannot_write(db):
    queue_jobs(db)
    stale = claim_next(db, "frozen", seconds=-1)
    leases.reap(db)
    fresh = claim_next(db, "other", 60)
    with pytest.raises(leases.LeaseLostError), db.write() as session:
        leases.renew(session, stale)
    with db.write() as session:
        assert leases.renew(session, fresh).worker_id == "other"


def test_a_job_that_keeps_losing_its_worker_fails(db):
    (job_id,) = queue_jobs(db)
    for _ in range(CRASH_CAP):
        assert claim_next(db, "w", seconds=-1)
        leases.reap(db)
    job = load(db, job_id)
    assert (job.status, job.error["code"]) == ("failed", "worker_lost")


def test_a_pause_outlasts_the_worker_that_was_to_obey_it(db):
    (job_id,) = queue_jobs(db)
    claim_next(db, "w", seconds=-1)
    with db.write() as session:
        lifecycle.pause(session, session.get(Job, job_id))
    leases.reap(db)
    assert load(db, job_id).status == "paused"


@pytest.mark.parametrize(("planned", "status"), [(None, "failed"), (50, "failed"), (500, "queued")])
def test_a_job_too_large_for_the_last_worker_waits_only_if_it_has_run_on_a_larger_one(db, planned, status):
    (job_id,) = queue_jobs(db)
    lease = claim_next(db, "small", 60)
    with db.write() as session:
        workers.heartbeat(session, "small", "cpu", Machine(None, 0, 100, 100, 1), 60)
        job = leases.renew(session, lease)
        job.memory = planned and {"gpu_bytes": 0, "host_bytes": planned}
        leases.reject_as_too_large(session, job, "does_not_fit", "It does not fit.", None)
    assert load(db, job_id).status == status
    assert claim_next(db, "small", 60) is None
    assert bool(claim_next(db, "large", 60)) == (status == "queued")


def test_a_job_that_had_the_whole_host_waits_while_it_is_shared_and_previews_plan_for_the_share(db):
    (job_id,) = queue_jobs(db)
    lease, machine = claim_next(db, "first", 60), Machine(None, 0, 100, 100, 4, memory_limits={"host": 100})
    with db.write() as session:
        for name in ("first", "second"):
            workers.heartbeat(session, name, "cpu", machine, 60)
    with db.write() as session:
        assert workers.largest_machine(session).host_bytes == 50
        session.merge(CapacityFailure(job_id=job_id, worker_id="second"))
        job = leases.renew(session, lease)
        job.memory = {"gpu_bytes": 0, "host_bytes": 80}
        leases.reject_as_too_large(session, job, "does_not_fit", "It does not fit.", None)
        session.get(Worker, "second").last_seen_at = 0
    assert load(db, job_id).status == "queued"
    with db.read() as session:
        assert workers.share_of(session, "first").machine.host_bytes == 100


def let_pass(db, job_id, seconds):
    """Moves the attempt's start and the end of its lease into the past."""
    with db.write() as session:
        job = session.get(Job, job_id)
        job.running_since -= seconds
        job.lease_expires_at -= seconds


def test_the_running_time_sums_the_attempts_that_have_ended_and_stops_with_a_lost_lease(db):
    (job_id,) = queue_jobs(db)
    lease = claim_next(db, "w", 60)
    let_pass(db, job_id, 1000)
    assert load(db, job_id).running_seconds == 0
    with db.write() as session:
        lifecycle.fail(session, leases.renew(session, lease), "code", "It failed.")
    first = load(db, job_id).running_seconds
    assert 1000 <= first < 1030

    with db.write() as session:
        lifecycle.resume(session, session.get(Job, job_id))
    claim_next(db, "w", 500)
    let_pass(db, job_id, 8 * 3600)
    assert load(db, job_id).running_seconds == first
    leases.reap(db)
    with db.write() as session:
        lifecycle.cancel(session, session.get(Job, job_id))
    assert 500 <= round(load(db, job_id).running_seconds - first) < 530
