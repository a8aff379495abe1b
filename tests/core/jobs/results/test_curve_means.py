import random
import sys
from statistics import fmean

import pytest

from megatune_core.db.tables import Job
from megatune_core.jobs.results import curve_means, curves
from megatune_engine.reports import Metrics
from tests.core.queued_jobs import queue_jobs


def curve_of(db, values):
    """Stores rows by step, and returns the function that reads their means."""
    (job_id,) = queue_jobs(db)
    with db.write() as session:
        curves.record(session, session.get(Job, job_id), [Metrics(*row, 0) for row in values.items()])
    return lambda mean_of, after=-1, before=None: curve_means.read(
        db, job_id, after=after, before=before, mean_of=mean_of
    )


def test_each_group_has_the_means_of_its_finite_values_under_its_last_step(db):
    means = curve_of(
        db,
        {
            0: {"valid_loss": 9.0},
            1: {"train_loss": 1.0, "grad_norm": float("nan")},
            2: {"train_loss": float("inf"), "grad_norm": None},
            3: {"train_loss": 4.0, "valid_loss": 5.0},
            7: {"train_loss": 0.0},
            8: {"train_loss": 3},
        },
    )
    assert means(3) == [
        {"step": 0, "valid_loss": 9.0},
        {"step": 3, "train_loss": 2.5, "grad_norm": None, "valid_loss": 5.0},
        {"step": 8, "train_loss": 1.5},
    ]
    assert means(3, after=1, before=8) == [
        {"step": 3, "train_loss": 4.0, "grad_norm": None, "valid_loss": 5.0},
        {"step": 7, "train_loss": 0.0},
    ]
    assert means(3, after=8) == []


def test_a_group_may_span_several_reads(db):
    noise = random.Random(0).random
    losses = [noise() for _ in range(12_000)]
    means = curve_of(db, {step: {"train_loss": loss} for step, loss in enumerate(losses, start=1)})
    assert means(7000) == [
        {"step": 7000, "train_loss": pytest.approx(fmean(losses[:7000]), rel=1e-12)},
        {"step": 12_000, "train_loss": pytest.approx(fmean(losses[7000:]), rel=1e-12)},
    ]
    assert [row["train_loss"] for row in means(1)] == losses


def test_the_largest_values_do_not_overflow(db):
    most = sys.float_info.max
    means = curve_of(
        db, {step: {"same": most, "mixed": most * (-1) ** (step > 1250)} for step in range(1, 2501)}
    )
    (row,) = means(2500)
    assert row["same"] == pytest.approx(most)
    assert abs(row["mixed"]) < most * 1e-12
    assert all(row["same"] == pytest.approx(most) for size in (1, 2, 3, 7, 1001) for row in means(size))
