from sqlalchemy import select

from megatune_core.db.tables import Event, Job
from megatune_core.jobs.scheduling import lifecycle
from tests.core.queued_jobs import load, queue_jobs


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
