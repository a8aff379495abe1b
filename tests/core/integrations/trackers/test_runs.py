from concurrent.futures import ThreadPoolExecutor

import pytest

from megatune_core.db.integration_tables import TrackerRun
from megatune_core.integrations.trackers import runs
from megatune_core.integrations.trackers.client_process import JobState
from megatune_core.jobs import actions
from megatune_core.jobs.scheduling import lifecycle
from megatune_core.jobs.scheduling.leases import LeaseLostError
from tests.core.integrations.job_rows import MLFLOW, WANDB, JobRow, skip_the_wait


def claim(service):
    (run_id,) = runs.due(service)
    return runs.claim(service, run_id)


def test_a_job_has_a_run_for_each_entry_once_it_has_started(service):
    job = JobRow(service, WANDB, MLFLOW).move("paused", "queued")
    assert runs.due(service) == []
    job.move("running", "queued", "running")
    assert [runs.claim(service, run_id).entry for run_id in sorted(runs.due(service))] == [WANDB, MLFLOW]


def test_one_process_holds_a_run_until_its_lease_ends(service_on_each):
    service = service_on_each
    JobRow(service, MLFLOW).move("running")
    with ThreadPoolExecutor(4) as pool:
        (first,) = filter(None, pool.map(runs.claim, [service] * 4, runs.due(service) * 4))
    first.note_stored(7, ["train_loss"])
    skip_the_wait(service, TrackerRun)
    assert claim(service).run.sent_step == 7
    with pytest.raises(LeaseLostError):
        first.note_stored(8, [])


def test_a_change_of_status_while_a_run_is_being_closed_is_not_lost(service_on_each):
    service = service_on_each
    job = JobRow(service, MLFLOW).move("running", "failed")
    lease = claim(service)
    job.move("queued", "running", "failed")
    lease.release(JobState("failed", 1, {}, {}))
    claim(service).release(JobState("failed", 2, {}, {}))
    assert runs.due(service) == []

    job.move("queued", "running")
    claim(service).release(JobState("running", 3, {}, {}))  # the API has stopped
    assert runs.due(service, with_running_jobs=False) == []
    lease = claim(service)
    actions.delete(service, "p", job.move("cancelled").id)
    lease.release(JobState("cancelled", 3, {}, {}))
    assert runs.due(service) == []


def test_failures_warn_once_and_past_the_cap_wait_for_the_next_status(service, monkeypatch):
    monkeypatch.setattr(lifecycle, "RETRY_CAP", 3)
    job = JobRow(service, MLFLOW).move("running")
    for _ in range(3):
        claim(service).fail("It is away.")
        assert runs.due(service) == []
        skip_the_wait(service, TrackerRun)
    assert runs.due(service) == []
    job.move("succeeded")
    claim(service).fail("It is still away.")
    (warning,) = job.events("warn")
    assert warning.startswith("Cannot report to MLflow. It is away. The job is not affected")
