"""A project's jobs of one kind, a page at a time."""

from collections.abc import Mapping, Sequence

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from megatune_core.db.columns import storable
from megatune_core.db.tables import Job, Kind


def newest_first(
    session: Session,
    project: str,
    kind: Kind,
    *,
    limit: int,
    after: str | None = None,
    status: str | None = None,
    labels: Mapping[str, str] | None = None,
    search: str | None = None,
    training_job_id: str | None = None,
) -> Sequence[Job]:
    """Each word of `search` must be part of the job's id, its suffix, its model's name or its base model's.

    `training_job_id` is for exports: it keeps those whose source that job trained.
    """
    query = select(Job).filter_by(project=project, kind=kind).order_by(Job.id.desc())
    if after:
        query = query.where(Job.id < after)
    if status:
        query = query.filter_by(status=status)
    if training_job_id:
        query = query.where(Job.recipe["source"]["training_job_id"].as_string() == training_job_id)
    for word in storable(search or "").split():
        places = Job.id, Job.suffix, Job.name, Job.recipe["model"]["name"].as_string()
        query = query.where(or_(*(place.icontains(word, autoescape=True) for place in places)))
    if labels:  # matched here, as the two databases disagree on keys that need escaping
        labelled = session.execute(query.with_only_columns(Job.id, Job.labels))
        matching = [job_id for job_id, its in labelled if labels.items() <= (its or {}).items()]
        query = query.where(Job.id.in_(matching[:limit]))
    return session.scalars(query.limit(limit)).all()
