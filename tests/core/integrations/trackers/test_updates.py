import math

import pytest

from megatune_core.db.integration_tables import TrackerRun
from megatune_core.integrations.trackers import runs
from megatune_core.integrations.trackers.updates import Updates
from megatune_core.jobs import actions
from megatune_core.jobs.results import curves
from tests.core.integrations.job_rows import MLFLOW, JobRow, rows


@pytest.fixture
def job(service):
    return JobRow(service, MLFLOW).move("running")


@pytest.fixture
def updates(service, job):
    lease = runs.claim(service, rows(service, TrackerRun)[0].id)
    return Updates(service.db, lease.run, lease.job)


def test_each_value_is_sent_once_though_validation_comes_late_and_a_crash_repeats_steps(job, updates):
    job.report(1, 2, 3, train_loss=1.0)
    assert list(updates.next(False).steps) == [1, 2, 3]
    assert updates.next(False) is None

    with job.locked() as (session, row):
        curves.rewind(session, row, 1)
    job.report(2, train_loss=1.0)
    assert updates.next(False) is None
    job.report(3, train_loss=1.0, valid_loss=2.0)
    assert updates.next(False).steps == {3: {"valid_loss": 2.0}}
    job.report(4, train_loss=math.inf)
    assert math.isnan(updates.next(False).steps[4]["train_loss"])


def test_a_long_curve_is_sent_whole_before_the_run_is_closed(job, updates):
    job.report(*range(1200), train_loss=1.0)
    job.move("succeeded")
    sent = [updates.next(False) for _ in range(3)]
    assert [update.is_last for update in sent] == [False, False, True]
    assert [step for update in sent for step in update.steps] == list(range(1200))


def test_hyperparameters_wait_until_they_are_resolved_or_the_job_has_ended(job, updates):
    assert updates.next(False).job.settings == {"job_id": job.id, "model": "toy", "seed": 0}
    job.move("failed")
    assert updates.next(False).job.settings["n_epochs"] == 2
    job.set(resolved_hyperparameters={"n_epochs": 2, "batch_size": 8})
    assert updates.next(False).job.settings["batch_size"] == 8


def test_a_run_is_closed_when_the_service_stops_or_its_job_is_deleted(service, job, updates):
    stopping = updates.next(True)
    assert (stopping.is_last, stopping.job.status) == (True, "running")
    actions.delete(service, "p", job.move("cancelled").id)
    deleted = updates.next(False)
    assert (deleted.is_last, deleted.job.status) == (True, "cancelled")
