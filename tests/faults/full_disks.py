"""Faults that fill a real file system: the data folder's, which holds scratch, or the storage folder's."""

import signal
import time

from testkit.client import JOBS
from testkit.processes import wait_until
from tests.faults.faults import LEASE_RAN_OUT, SHUTTING_DOWN, loses_no_step, restart

DISK_FAULTS = []


def fault(function):
    DISK_FAULTS.append(function)
    return function


def either_disk(campaign):
    return campaign.random.choice([campaign.data_disk, campaign.storage_disk])


def comes_to_wait(campaign, target):
    """False if the attempt ends first, as one does that had saved just before the disk was filled."""

    def is_waiting():
        return (campaign.service.job(target.job_id)["progress"] or {}).get("phase") == "waiting_for_space"

    wait_until(lambda: is_waiting() or campaign.has_changed(target), "the job to wait for space")
    return not campaign.has_changed(target)


@fault
def fill_disk_for_a_while(campaign, target):
    """Meanwhile a user cancels a job, and deletes it and its file."""
    client = campaign.greedy_client
    body = client.job_body(campaign.model, max_steps=10**6)
    job_id = client.post(JOBS, body)["id"]
    with campaign.data_disk.full():
        assert client.get("/healthz")["status"] == "disk_full"
        client.post(f"{JOBS}/{job_id}/cancel")
        client.delete(f"{JOBS}/{job_id}")
        client.delete(f"/v1/files/{body['training_file']}")
        time.sleep(campaign.random.uniform(1, 3))


@fault
@loses_no_step
def fill_disk_until_the_final_save(campaign, target):
    with either_disk(campaign).full():
        comes_to_wait(campaign, target)
    return "succeeded"


@fault
@loses_no_step
def pause_on_a_full_disk(campaign, target):
    service = campaign.service
    with either_disk(campaign).full():
        service.http.post(f"{JOBS}/{target.job_id}/pause")
        comes_to_wait(campaign, target)
    campaign.ending_of(target)
    service.http.post(f"{JOBS}/{target.job_id}/resume")
    return "The job is paused"


@fault
@loses_no_step
def terminate_worker_on_a_full_disk(campaign, target):
    """It cannot save, so it stays until it can."""
    with campaign.data_disk.full():
        target.worker.send(signal.SIGTERM)
        comes_to_wait(campaign, target)
    wait_until(lambda: not target.worker.is_running, "the worker to exit")
    target.worker.start()
    return SHUTTING_DOWN


@fault
@loses_no_step
def terminate_worker_with_full_storage(campaign, target):
    with campaign.storage_disk.full():
        restart(target.worker, signal.SIGTERM)
    return f"{SHUTTING_DOWN}, and keeps"


@fault
@loses_no_step
def kill_worker_while_the_final_model_waits(campaign, target):
    with campaign.storage_disk.full():
        comes_to_wait(campaign, target)
        restart(target.worker)
    return LEASE_RAN_OUT
