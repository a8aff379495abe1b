"""One machine, whose SQLite database, scratch and storage are on real file systems that fill up."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from megatune_engine.system.disk_space import SPARE_BYTES
from testkit.client import CHECKPOINTS, JOBS, chat_rows, error_of
from testkit.disks import mounted_or_skip
from testkit.processes import wait_until
from testkit.service import run_service

LEASE_SECONDS = 5
MB = 2**20


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    with (
        mounted_or_skip(folder / "data") as disk,
        mounted_or_skip(folder / "data/storage") as storage_disk,
        run_service(folder, toy=True, lease_seconds=LEASE_SECONDS) as service,
    ):
        service.disk, service.storage_disk = disk, storage_disk
        service.unbroken = service.outcome(service.train()["id"])
        yield service


@pytest.fixture
def held_job(service, tmp_path):
    """At step 3 of 5, until `go` exists."""
    job_id = service.submit(script={"hold_at": 3, "release": str(tmp_path / "go")})
    service.wait_for(job_id, "running", step=3)
    return job_id


def test_at_zero_free_bytes_a_user_can_still_cancel_and_delete(service):
    long = service.train(max_steps=3000)
    running = service.wait_for(service.submit(script={"hold_at": 1}), "running", step=1)
    waiting = [service.job(service.submit()) for _ in range(5)]
    with service.disk.full():
        assert service.get("/healthz")["status"] == "disk_full"
        refused = service.http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": b"{}"})
        assert "Delete old jobs or files" in error_of(refused, 507)["message"]
        for job in [*waiting, running]:
            service.disk.fill()
            assert service.post(f"{JOBS}/{job['id']}/cancel")["status"] == "cancelled"
        for job in (long, running):
            service.disk.fill()
            assert service.delete(f"{JOBS}/{job['id']}")["deleted"]
        assert service.delete(f"/v1/files/{long['training_file']}")["deleted"]
    assert service.get("/healthz")["status"] == "ok"


def test_the_final_model_outwaits_its_lease_on_a_full_disk(service, held_job, tmp_path):
    with service.disk.full():
        (tmp_path / "go").touch()
        service.wait_for_phase(held_job, "waiting_for_space")
        time.sleep(1.5 * LEASE_SECONDS)
    service.wait_for(held_job, "succeeded")
    assert "attempt 2" not in service.messages(held_job)
    assert service.outcome(held_job) == service.unbroken


def test_a_job_is_paused_only_once_it_can_resume(service, held_job, tmp_path):
    with service.storage_disk.full():
        service.post(f"{JOBS}/{held_job}/pause")
        job = service.wait_for_phase(held_job, "waiting_for_space")
        assert (job["status"], job["pause_requested"]) == ("running", True)
        service.wait_for_message(held_job, "Waiting to store the checkpoint of step 3")
        assert "and 0.0 MB is free" in service.messages(held_job)
    service.wait_for(held_job, "paused")
    (tmp_path / "go").touch()
    service.post(f"{JOBS}/{held_job}/resume")
    service.wait_for(held_job, "succeeded")
    assert "Resuming from step 3." in service.messages(held_job)
    assert service.outcome(held_job) == service.unbroken


def test_the_checkpoint_to_resume_from_can_be_deleted_only_to_make_way_for_newer_weights(
    service, held_job, tmp_path
):
    service.post(f"{JOBS}/{held_job}/pause")
    service.wait_for(held_job, "paused")
    checkpoint = f"{CHECKPOINTS}/{service.checkpoints(held_job)[0]['id']}"
    with service.disk.full(leaving=30 * MB):
        service.post(f"{JOBS}/{held_job}/resume")
        service.wait_for_phase(held_job, "waiting_for_space")
        assert "would resume from" in error_of(service.http.delete(checkpoint), 409)["message"]
    service.wait_for(held_job, "running", step=4)
    with service.disk.full(leaving=30 * MB):
        (tmp_path / "go").touch()
        service.wait_for_phase(held_job, "waiting_for_space")
        service.delete(checkpoint)
    service.wait_for(held_job, "succeeded")
    assert service.outcome(held_job) == service.unbroken


def test_a_final_model_that_waits_for_storage_is_published_after_a_restart(service, held_job, tmp_path):
    worker = service.workers[0]
    with service.storage_disk.full():
        (tmp_path / "go").touch()
        service.wait_for_phase(held_job, "waiting_for_space")
        assert worker.stop(signal.SIGTERM) == 0
        assert service.job(held_job)["status"] == "queued"
    worker.start()
    service.wait_for(held_job, "succeeded")
    assert "Found the final model" in service.messages(held_job)
    assert service.messages(held_job).count("Loaded.") == 1
    assert service.outcome(held_job) == service.unbroken
    wait_until(lambda: not list(service.settings.outbox_dir.iterdir()), "the outbox to be emptied")


def test_chunked_uploads_at_once_cannot_take_the_spare_space(service):
    """None states its size, and together they are larger than the disk."""
    uploads, least_free, over = 4, [service.disk.free_bytes], threading.Event()

    def form():
        yield b'--x\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nfine-tune\r\n'
        yield b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\n'
        yield from [b"a" * MB] * 100
        yield b"\r\n--x--\r\n"

    def upload(_):
        headers = {"content-type": "multipart/form-data; boundary=x"}
        with suppress(httpx.WriteError):  # the refusal can come before the client has sent all
            assert error_of(service.http.post("/v1/files", content=form(), headers=headers), 507)

    def watch():
        while not over.wait(0.002):
            least_free.append(service.disk.free_bytes)

    with ThreadPoolExecutor(uploads + 1) as pool:
        pool.submit(watch)
        try:
            list(pool.map(upload, range(uploads)))
        finally:
            over.set()
    assert SPARE_BYTES - uploads * 2 * MB < min(least_free) < least_free[0]
    assert service.upload(chat_rows())["status"] == "processed"
