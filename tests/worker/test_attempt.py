import signal

import psutil
import pytest

from megatune_core.jobs.scheduling.lifecycle import CRASH_CAP
from testkit.client import JOBS, error_of
from testkit.processes import is_alive, wait_until
from testkit.service import run_service
from tests.service_fixtures import HF_TOKEN


@pytest.fixture(scope="module")
def unbroken(service_on_sqlite):
    return service_on_sqlite.outcome(service_on_sqlite.train()["id"])


def test_a_crash_fails_the_job_with_its_reason_and_the_next_one_runs(client_on_each):
    client = client_on_each
    crashing, following = client.submit(script={"raise_at": 2}), client.submit()
    error = client.wait_for(crashing, "failed")["error"]
    assert error["message"] == "RuntimeError: CUDA error: an illegal memory access was encountered"
    client.wait_for(following, "succeeded")


def test_a_job_that_keeps_killing_its_process_is_given_up(client):
    job_id = client.submit(script={"segfault_at": 2})
    assert "SIGSEGV" in client.wait_for(job_id, "failed")["error"]["message"]
    assert client.messages(job_id).count("Started on") == CRASH_CAP


def test_a_full_disk_is_named_and_the_job_resumes_once_there_is_room(client, unbroken, tmp_path):
    job_id = client.submit(
        script={"fill_disk_at": 4, "release": str(tmp_path / "room")}, checkpoint_interval=2
    )
    error = client.wait_for(job_id, "failed")["error"]
    assert error["code"] == "disk_full"
    assert "No space left on device" in error["message"]
    (tmp_path / "room").touch()
    assert client.post(f"{JOBS}/{job_id}/resume")["error"] is None
    client.wait_for(job_id, "succeeded")
    assert "Resuming from step 2." in client.messages(job_id)
    assert client.outcome(job_id) == unbroken


def test_the_final_model_waits_for_storage_that_is_failing(client, unbroken, tmp_path):
    job_id = client.submit(script={"hold_at": 1, "release": str(tmp_path / "go")})
    client.wait_for(job_id, "running", step=1)
    obstacle = client.service.settings.data_dir / "storage/jobs" / job_id
    obstacle.touch()
    (tmp_path / "go").touch()
    wait_until(lambda: "Waiting to store the final model" in client.messages(job_id), "a warning")
    obstacle.unlink()
    client.wait_for(job_id, "succeeded")
    assert "attempt 2" not in client.messages(job_id)
    assert client.outcome(job_id) == unbroken


def test_a_job_waits_for_storage_that_cannot_be_read_and_counts_no_crash(client, unbroken, tmp_path):
    first = client.submit(script={"hold_at": 1})
    client.wait_for(first, "running", step=1)
    job_id = client.submit()
    obstacle = client.service.settings.data_dir / "storage/jobs" / job_id
    obstacle.parent.mkdir(exist_ok=True)
    obstacle.symlink_to(obstacle)
    client.post(f"{JOBS}/{first}/cancel")
    wait_until(lambda: "Waiting to read the storage" in client.messages(job_id), "a warning")
    obstacle.unlink()
    client.wait_for(job_id, "succeeded")
    assert "attempt 2" not in client.messages(job_id)
    assert client.outcome(job_id) == unbroken


def test_a_pause_frees_the_worker_and_loses_no_step(client_on_each, unbroken, tmp_path):
    client = client_on_each
    job_id = client.submit(script={"hold_at": 3, "release": str(tmp_path / "go")})
    client.wait_for(job_id, "running", step=3)
    waiting = client.submit()
    assert client.job(waiting)["queue_position"] == 1
    assert client.post(f"{JOBS}/{job_id}/pause")["pause_requested"]
    client.wait_for(waiting, "succeeded")
    assert client.job(job_id)["status"] == "paused"

    (tmp_path / "go").touch()
    client.post(f"{JOBS}/{job_id}/resume")
    client.wait_for(job_id, "succeeded")
    assert "Resuming from step 3." in client.messages(job_id)
    assert client.outcome(job_id) == unbroken
    assert error_of(client.http.post(f"{JOBS}/{job_id}/pause"), 400)["code"] == "invalid_status"


def test_a_pause_does_not_wait_for_a_job_that_has_trained_nothing(client):
    job_id = client.submit(script={"hang_at": 1})
    wait_until(lambda: client.metrics(job_id), "step 0")
    client.post(f"{JOBS}/{job_id}/pause")
    assert client.wait_for(job_id, "paused")["step"] == 0


def test_a_job_without_state_cannot_pause(client):
    job_id = client.submit(script={"hold_at": 1}, resumable=False)
    client.wait_for(job_id, "running")
    assert "resumable" in error_of(client.http.post(f"{JOBS}/{job_id}/pause"), 400)["message"]


def test_cancel_kills_even_a_hung_trainer_with_all_that_it_started(client):
    job_id = client.submit(script={"hang_at": 2})
    client.wait_for(job_id, "running", step=1)
    family = client.service.workers[0].child().children(recursive=True)
    assert "sleep" in map(psutil.Process.name, family)
    assert client.post(f"{JOBS}/{job_id}/cancel")["status"] == "cancelled"
    wait_until(lambda: not any(map(is_alive, family)), "the trainer to die", seconds=30)


def test_the_hub_token_reaches_the_trainer_but_no_event(client):
    job = client.train(script={"say": "token $HF_TOKEN, key $MEGATUNE_API_KEY"})
    assert "token ***, key $MEGATUNE_API_KEY" in client.messages(job["id"])
    assert HF_TOKEN not in client.service.workers[0].log.read_text()


def test_the_compilers_cache_is_in_the_data_folder_unless_it_is_set(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    with run_service(tmp_path, toy=True, environment={"TRITON_CACHE_DIR": "/elsewhere"}) as service:
        job = service.train(script={"say": "$TORCHINDUCTOR_CACHE_DIR and $TRITON_CACHE_DIR"})
        assert f"{service.settings.data_dir / 'compiled'} and /elsewhere" in service.messages(job["id"])


def test_sigterm_saves_and_requeues(tmp_path, unbroken):
    with run_service(tmp_path, toy=True) as service:
        job_id = service.submit(script={"hold_at": 3, "release": str(tmp_path / "go")})
        service.wait_for(job_id, "running", step=3)
        assert service.workers[0].stop(signal.SIGTERM) == 0
        assert service.job(job_id)["status"] == "queued"
        assert service.get("/v1/workers")["data"] == []

        (tmp_path / "go").touch()
        service.workers[0].start()
        service.wait_for(job_id, "succeeded")
        assert "Resuming from step 3." in service.messages(job_id)
        assert service.outcome(job_id) == unbroken


def test_the_watchdog_restarts_a_trainer_that_hangs(tmp_path, unbroken):
    with run_service(tmp_path, toy=True, stall_seconds=4) as service:
        job_id = service.submit(script={"hang_at": 4, "release": str(tmp_path / "go")}, checkpoint_interval=2)
        service.wait_for(job_id, "running", step=3)
        (tmp_path / "go").touch()
        service.wait_for(job_id, "succeeded")
        assert "made no progress for 4 seconds" in service.messages(job_id)
        assert service.outcome(job_id) == unbroken


def test_a_job_waits_out_the_hub_while_others_have_its_worker(tmp_path, unbroken):
    with run_service(tmp_path, toy=True, lease_seconds=8) as service:
        job_id = service.submit(script={"hub_is_down": True, "release": str(tmp_path / "up")})
        service.wait_for_message(job_id, "answered 503 when asked for toy. The job is back in the queue")
        service.train()
        (tmp_path / "up").touch()
        service.wait_for(job_id, "succeeded")
        assert "to try again in 2 seconds" in service.messages(job_id)
        assert service.outcome(job_id) == unbroken


def test_a_job_whose_judge_is_down_waits_in_the_queue(client):
    job_id = client.submit(script={"judge_is_down": True})
    client.wait_for_message(job_id, "The judge answered 503. The job is back in the queue")
    assert client.job(job_id)["error"] is None
