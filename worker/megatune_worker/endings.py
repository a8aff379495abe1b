"""How each kind of job ends. Its last checkpoint, its result file and its success become true in one transaction."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sqlalchemy.orm import Session

from megatune_core.db.tables import File, Job, JobInput, Kind, new_id
from megatune_core.jobs.results import checkpoints, curves
from megatune_core.jobs.scheduling import lifecycle
from megatune_core.jobs.scheduling.leases import Lease
from megatune_core.jobs.scheduling.lifecycle import Status
from megatune_core.service import Service
from megatune_engine.evaluation.spec import RESULT_ROWS, RESULT_SUMMARY
from megatune_engine.ranking import merit
from megatune_engine.reports import Saved


@dataclass(frozen=True)
class Ending:
    store: Callable[[], None]  # puts the result file in storage, and may be repeated until it works
    commit: Callable[[Session, Job], None]  # then writes the rows, under the lease


def ending_of(service: Service, lease: Lease, saved: Saved, key: str) -> Ending:
    """`saved` is the job's final checkpoint, which is stored under `key`."""
    match lease.kind:
        case Kind.EVALUATION:
            return _of_evaluation(service, saved)
        case Kind.EXPORT:
            return _of_conversion(saved, key)
    return _of_training(service, lease, saved, key)


def _of_training(service: Service, lease: Lease, saved: Saved, key: str) -> Ending:
    table, file_id = saved.folder.with_name("results.csv"), new_id("file-")

    def store() -> None:
        curves.write_csv(service.db, lease.job_id, table)
        service.storage.put(table, File.key_of(file_id))

    def commit(session: Session, job: Job) -> None:
        final = checkpoints.publish(session, job, saved, key)
        _add_result_file(session, job, file_id, table, "step_metrics.csv")
        message = f"The job has succeeded. Its model is {job.name}."
        best = checkpoints.best_of(checkpoints.of_job(session, job.id))
        if best and merit(best.metrics) != merit(final.metrics):
            message += f" Step {best.step} validated better: that is {best.name}."
        lifecycle.move(session, job, Status.SUCCEEDED, message)

    return Ending(store, commit)


def _of_evaluation(service: Service, saved: Saved) -> Ending:
    rows, file_id = saved.folder / "model" / RESULT_ROWS, new_id("file-")

    def commit(session: Session, job: Job) -> None:
        job.outcome = {"results": json.loads(rows.with_name(RESULT_SUMMARY).read_text())}
        _add_result_file(session, job, file_id, rows, RESULT_ROWS)
        lifecycle.move(session, job, Status.SUCCEEDED, "The evaluation has succeeded.")

    return Ending(partial(service.storage.put, rows, File.key_of(file_id)), commit)


def _of_conversion(saved: Saved, key: str) -> Ending:
    """An export with a push still to do stays `running`. Its result is published now, so a retry need not convert."""

    def commit(session: Session, job: Job) -> None:
        checkpoint = checkpoints.publish(session, job, saved, key)
        job.outcome = {"checkpoint_id": checkpoint.id}
        if job.recipe["push_to_hub"]:
            lifecycle.reset_failure_counts(job)
            session.merge(JobInput(job_id=job.id, input_id=checkpoint.id))
        else:
            lifecycle.move(session, job, Status.SUCCEEDED, "The export has succeeded.")

    return Ending(lambda: None, commit)


def end_push(url: str, session: Session, job: Job) -> None:
    job.outcome = (job.outcome or {}) | {"hub_url": url}
    lifecycle.move(session, job, Status.SUCCEEDED, f"The export has succeeded. It is at {url}")


def _add_result_file(session: Session, job: Job, file_id: str, path: Path, filename: str) -> None:
    size, job.result_file_id = path.stat().st_size, file_id
    session.add(
        File(
            id=file_id,
            project=job.project,
            filename=filename,
            purpose="fine-tune-results",
            bytes=size,
            status="processed",
        )
    )
