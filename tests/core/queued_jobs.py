"""Bare job rows, for tests that need no service."""

from megatune_core.db.tables import Job, new_id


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
