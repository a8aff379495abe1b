"""A job's metrics averaged over groups of steps. Thinning keeps the extremes, so a mean of its rows is biased."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby, islice

from megatune_core.db.database import Database
from megatune_core.db.tables import Json
from megatune_core.jobs.results import curves

_BATCH = 1000  # rows of a group that are held at once
# Totals are kept at this scale, where no curve has enough values to overflow. A power of two changes no digit.
_SCALE = 2.0**-64


def read(db: Database, job_id: str, *, after: int, before: int | None, mean_of: int) -> list[Json]:
    """Steps 1 to `mean_of` are a group, and so on. Step 0 is one by itself."""
    rows = curves.read_in_pages(db, job_id, after=after, before=before)
    return [_mean_row(group) for _, group in groupby(rows, lambda row: (row["step"] - 1) // mean_of)]


def _mean_row(rows: Iterator[Json]) -> Json:
    totals: defaultdict[str, float] = defaultdict(float)
    counts: defaultdict[str, int] = defaultdict(int)
    while batch := list(islice(rows, _BATCH)):
        last_step = batch[-1]["step"]
        for name in dict.fromkeys(chain.from_iterable(batch)):
            values = [value for row in batch if (value := row.get(name)) is not None]
            totals[name] += _scaled_sum(values)
            counts[name] += len(values)
    means = {name: totals[name] / count / _SCALE if count else None for name, count in counts.items()}
    return means | {"step": last_step}


def _scaled_sum(values: list[float]) -> float:
    total = sum(values)
    return total * _SCALE if math.isfinite(total) else sum(value * _SCALE for value in values)
