"""A job's metrics, one row a step: writing, rewinding, thinning and exporting them."""

import csv
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, delete, insert, select
from sqlalchemy.orm import Session

from megatune_core.columns import storable
from megatune_core.database import Database
from megatune_core.tables import Event, Job, Json, Metric, SampleSet
from megatune_engine.reports import Metrics

_PAGE = 5000


def record(session: Session, job: Job, reports: Sequence[Metrics]) -> None:
    """A step that is reported twice, as when it is validated, keeps one row with both sets of values."""
    steps = Metric.job_id == job.id, Metric.step >= min(report.step for report in reports)
    rows = dict(session.execute(select(Metric.step, Metric.values).where(*steps)).all())
    if rows:
        session.execute(delete(Metric).where(*steps))
    latest = dict(job.latest_metrics)
    for report in reports:
        rows[report.step] = rows.get(report.step, {}) | report.values
        latest |= report.values
    session.execute(insert(Metric), [as_row(job.id, step, values) for step, values in rows.items()])
    job.step, job.trained_tokens, job.latest_metrics = reports[-1].step, reports[-1].trained_tokens, latest


def as_row(job_id: str, step: int, values: Json) -> Json:
    values = storable(values)
    is_validated = any(name.startswith("valid_") for name in values)
    has_diverged = values.get("train_loss", 0) is None or values.get("grad_norm", 0) is None
    return {
        "job_id": job_id,
        "step": step,
        "loss": values.get("train_loss"),
        "grad_norm": values.get("grad_norm"),
        "landmark": is_validated or has_diverged,
        "values": values,
    }


def rewind(session: Session, job: Job, to_step: int | None) -> None:
    """Forget the steps that a new attempt is about to repeat: all of them, if it has no checkpoint."""
    last_kept = -1 if to_step is None else to_step
    for table in (Metric, SampleSet, Event):
        session.execute(delete(table).where(table.job_id == job.id, table.step > last_kept))
    job.step = to_step or 0


def read(
    session: Session, job_id: str, *, after: int = -1, before: int | None = None, limit: int | None = None
) -> list[Json]:
    return _read(session, _between(job_id, after, before), limit)


def read_thinned(
    session: Session, job_id: str, *, after: int, before: int | None, max_points: int
) -> list[Json]:
    outline = select(Metric.step, Metric.loss, Metric.grad_norm, Metric.landmark)
    outline = outline.where(*_between(job_id, after, before)).order_by(Metric.step)
    # Plain tuples from the driver: building result rows would take most of the time.
    with session.connection().execute(outline) as result:
        points = result.cursor.fetchall()
    if len(points) <= max_points:
        return read(session, job_id, after=after, before=before, limit=max_points)
    steps = thin(points, max_points)
    pages = (steps[start : start + _PAGE] for start in range(0, len(steps), _PAGE))
    return [row for page in pages for row in _read(session, [Metric.job_id == job_id, Metric.step.in_(page)])]


def thin(points: Sequence[Sequence[Any]], max_points: int) -> list[int]:
    """The steps worth drawing, of `(step, loss, grad_norm, landmark)` points. Averages would hide spikes."""
    all_steps, losses, norms = ([point[column] for point in points] for column in range(3))
    landmarks = [point[0] for point in points if point[3]]
    landmarks = landmarks[:: math.ceil(len(landmarks) / max(1, max_points // 2)) or 1]
    width = math.ceil(len(points) / max(1, (max_points - 2 - len(landmarks)) // 4))
    steps = dict.fromkeys([all_steps[-1], all_steps[0]])  # in order of importance
    for start in range(0, len(points), width):
        for series, choose in ((losses, max), (norms, max), (losses, min), (norms, min)):
            if known := [value for value in series[start : start + width] if value is not None]:
                steps[all_steps[series.index(choose(known), start)]] = None
    steps |= dict.fromkeys(landmarks)
    return sorted(list(steps)[:max_points])


def write_csv(db: Database, job_id: str, path: Path) -> None:
    names = list(dict.fromkeys(name for row in _all(db, job_id) for name in row)) or ["step"]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        # A curve can be named after a user's grader, and a spreadsheet runs what starts like a formula.
        writer.writerow(name if name[:1].isalnum() else f"'{name}" for name in names)
        writer.writerows([row.get(name) for name in names] for row in _all(db, job_id))


def _all(db: Database, job_id: str) -> Iterator[Json]:
    """In short reads, since on SQLite a long one would hold up every writer."""
    after = -1
    while True:
        with db.read() as session:
            page = read(session, job_id, after=after, limit=_PAGE)
        if not page:
            return
        yield from page
        after = page[-1]["step"]


def _between(job_id: str, after: int, before: int | None) -> list[ColumnElement[bool]]:
    return [Metric.job_id == job_id, Metric.step > after, *([] if before is None else [Metric.step < before])]


def _read(session: Session, where: list[ColumnElement[bool]], limit: int | None = None) -> list[Json]:
    query = select(Metric.step, Metric.values).where(*where).order_by(Metric.step).limit(limit)
    return [{"step": step, **values} for step, values in session.execute(query).all()]
