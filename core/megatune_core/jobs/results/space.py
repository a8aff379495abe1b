"""The storage that jobs take."""

from collections import Counter
from collections.abc import Sequence

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from megatune_core.db.tables import Checkpoint, File, Job
from megatune_core.service import Service


def stored_bytes(session: Session, jobs: Sequence[Job]) -> Counter[str]:
    """What deleting each job would free: its checkpoints, their resumable state and its result file."""
    sizes: Counter[str] = Counter()
    columns = Checkpoint.job_id, Checkpoint.files, Checkpoint.state_bytes
    for job_id, files, state_bytes in session.execute(
        select(*columns).where(Checkpoint.job_id.in_([job.id for job in jobs]))
    ):
        sizes[job_id] += sum(file["bytes"] for file in files) + (state_bytes or 0)
    if owners := {job.result_file_id: job.id for job in jobs if job.result_file_id}:
        for file_id, size in session.execute(select(File.id, File.bytes).where(File.id.in_(owners))):
            sizes[owners[file_id]] += size
    return sizes


def measure_older_states(service: Service) -> None:
    """The first release did not record the size of a checkpoint's resumable state."""
    unmeasured = Checkpoint.resumable, Checkpoint.state_bytes.is_(None)
    with service.db.read() as session:
        keys = session.scalars(select(Checkpoint.key).where(*unmeasured)).all()
    for key in keys:
        size = service.storage.total_size(f"{key}/state")
        with service.db.write() as session:
            session.execute(update(Checkpoint).filter_by(key=key).where(*unmeasured).values(state_bytes=size))
