"""A job's metrics, one row a step: writing, rewinding, thinning and exporting them."""

import csv
import math
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from operator import itemgetter
from pathlib import Path
from typing import Any

from pydantic_core import from_json
from sqlalchemy import ColumnElement, Select, Text, cast, delete, func, insert, select, update
from sqlalchemy.orm import Session

from megatune_core.db.columns import storable
from megatune_core.db.database import Database
from megatune_core.db.tables import Event, Job, Json, Metric, SampleSet
from megatune_engine.reports import Metrics

Point = Sequence[Any]  # the columns that thinning reads, as the driver's plain tuple
_STEP, _LOSS, _GRAD_NORM, _LANDMARK = range(4)

_PAGE = 5000
# When a stretch of this many steps is complete, its extremes are marked as peaks. Thinning a long curve reads only
# the peaks and the landmarks, and not every step.
_STRETCH = 128
_EXTREMES = 4  # the highest and lowest loss and gradient norm


def record(session: Session, job: Job, reports: Sequence[Metrics]) -> None:
    """A step that is reported again keeps one row, with the values of both reports."""
    first = min(report.step for report in reports)
    steps = Metric.job_id == job.id, Metric.step >= first
    rows = dict(session.execute(select(Metric.step, Metric.values).where(*steps)).all())
    if rows:
        session.execute(delete(Metric).where(*steps))
    latest = dict(job.latest_metrics)
    for report in reports:
        rows[report.step] = rows.get(report.step, {}) | report.values
        latest |= report.values
    session.connection().execute(
        insert(Metric), [_as_row(job.id, step, values) for step, values in rows.items()]
    )
    _mark_peaks(session, job.id, first, max(rows))
    job.step, job.trained_tokens, job.latest_metrics = reports[-1].step, reports[-1].trained_tokens, latest


def _mark_peaks(session: Session, job_id: str, first: int, last: int) -> None:
    """Mark the extremes of each stretch that the steps from `first` to `last` have completed."""
    start, stop = first // _STRETCH * _STRETCH, (last + 1) // _STRETCH * _STRETCH
    if start >= stop:
        return
    points = _outline(session, _between(job_id, start - 1, stop))
    for page in _pages(_extremes(points, start, _STRETCH)):
        peaks = update(Metric).where(Metric.job_id == job_id, Metric.step.in_(page))
        session.connection().execute(peaks.values(peak=True))


def _as_row(job_id: str, step: int, values: Json) -> Json:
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
    where = _between(job_id, after, before)
    ends = (select(end(Metric.step)).where(*where).scalar_subquery() for end in (func.min, func.max))
    first, last = session.execute(select(*ends)).one()
    if first is None or last - first < max_points:
        return read(session, job_id, after=after, before=before, limit=max_points)
    if (last - first) // _STRETCH * _EXTREMES >= max_points:
        # The range may cut the stretch at either end, or that stretch may not be whole yet.
        at_the_ends = ~Metric.step.between(first + _STRETCH, last - _STRETCH)
        where.append(Metric.peak | Metric.landmark | at_the_ends)
    pages = _pages(thin(_outline(session, where), max_points))
    return [row for page in pages for row in _read(session, [Metric.job_id == job_id, Metric.step.in_(page)])]


def thin(points: Sequence[Point], max_points: int) -> list[int]:
    """The steps worth drawing: both ends, each bucket's extremes and the landmarks. Averages would hide spikes."""
    first, last = points[0][_STEP], points[-1][_STEP]
    landmarks = [point[_STEP] for point in points if point[_LANDMARK]]
    stride = math.ceil(len(landmarks) / max(1, max_points // 2)) or 1  # they get at most half of the points
    landmarks = landmarks[::stride]
    buckets = max(1, (max_points - 2 - len(landmarks)) // _EXTREMES)
    extremes = _extremes(points, first, width=math.ceil((last - first + 1) / buckets))
    by_importance = list(dict.fromkeys([last, first, *extremes, *landmarks]))
    return sorted(by_importance[:max_points])


def _extremes(points: Sequence[Point], first: int, width: int) -> list[int]:
    """The steps with the highest and lowest loss and gradient norm, in each bucket of `width` steps from `first`."""
    steps = []
    for _, group in groupby(points, lambda point: (point[_STEP] - first) // width):
        bucket = list(group)
        for choose, column in product((max, min), (_LOSS, _GRAD_NORM)):
            if known := [point for point in bucket if point[column] is not None]:
                steps.append(choose(known, key=itemgetter(column))[_STEP])
    return steps


def _outline(session: Session, where: list[ColumnElement[bool]]) -> Sequence[Point]:
    query = select(Metric.step, Metric.loss, Metric.grad_norm, Metric.landmark).where(*where)
    return _tuples(session, query.order_by(Metric.step))


def _pages(steps: list[int]) -> Iterator[list[int]]:
    return (steps[start : start + _PAGE] for start in range(0, len(steps), _PAGE))


def write_csv(db: Database, job_id: str, path: Path) -> None:
    names = list(dict.fromkeys(name for row in read_in_pages(db, job_id) for name in row)) or ["step"]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        # A curve can be named after a user's grader, and a spreadsheet runs what starts like a formula.
        writer.writerow(name if name[:1].isalnum() else f"'{name}" for name in names)
        writer.writerows([row.get(name) for name in names] for row in read_in_pages(db, job_id))


def read_in_pages(db: Database, job_id: str, *, after: int = -1, before: int | None = None) -> Iterator[Json]:
    """In short reads, since on SQLite a long one would hold up every writer."""
    while True:
        with db.read() as session:
            page = read(session, job_id, after=after, before=before, limit=_PAGE)
        if not page:
            return
        yield from page
        after = page[-1]["step"]


def _between(job_id: str, after: int, before: int | None) -> list[ColumnElement[bool]]:
    conditions = [Metric.job_id == job_id, Metric.step > after]
    if before is not None:
        conditions.append(Metric.step < before)
    return conditions


def _read(session: Session, where: list[ColumnElement[bool]], limit: int | None = None) -> list[Json]:
    """The values come as text, since this parser is several times as fast as the driver's."""
    query = select(Metric.step, cast(Metric.values, Text)).where(*where).order_by(Metric.step).limit(limit)
    return [{"step": step, **from_json(values)} for step, values in _tuples(session, query)]


def _tuples(session: Session, query: Select[*tuple[Any, ...]]) -> Sequence[Point]:
    """Straight from the driver: building result rows would take most of the time."""
    with session.connection().execute(query) as result:
        return result.cursor.fetchall()
