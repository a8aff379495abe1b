"""A worker's two processes, and the signals that they get."""

import signal

import psutil
import pytest

from testkit.processes import is_alive, wait_until
from testkit.service import run_service


@pytest.fixture
def service(tmp_path):
    with run_service(tmp_path, toy=True) as service:
        yield service


def start_job(service, **script):
    return service.wait_for(service.submit(script=script), "running", step=1)["id"]


def test_killing_the_main_process_leaves_nothing_running(service):
    start_job(service, hang_at=2)
    family = service.workers[0].descendants()
    assert "sleep" in map(psutil.Process.name, family)
    service.workers[0].stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, family)), "the pool process and the trainer to die", seconds=30)


def test_the_worker_exits_when_its_pool_process_dies(service):
    start_job(service, hang_at=2)
    worker = service.workers[0]
    family = worker.descendants()
    worker.child().kill()
    wait_until(lambda: not worker.is_running and not any(map(is_alive, family)), "them to end", seconds=30)
    assert worker.stop() == 1
    assert "pool process" in worker.log.read_text()


def test_a_job_leaves_a_worker_whose_main_process_is_frozen(tmp_path):
    with run_service(tmp_path, toy=True, lease_seconds=4) as service:
        job_id = start_job(service, hold_at=1)
        training = service.workers[0].child().children(recursive=True)
        service.workers[0].send(signal.SIGSTOP)
        service.wait_for(job_id, "queued")
        wait_until(lambda: not any(map(is_alive, training)), "the trainer to die", seconds=30)
        service.workers[0].send(signal.SIGCONT)
        service.wait_for(job_id, "running", step=1)


def test_sigterm_to_both_processes_still_saves_and_requeues(service):
    job_id = start_job(service, hold_at=1)
    service.workers[0].child().terminate()
    assert service.workers[0].stop(signal.SIGTERM) == 0
    assert "The worker is shutting down. The job is back in the queue." in service.messages(job_id)
    assert len(service.checkpoints(job_id)) == 1


def test_a_second_signal_ends_the_worker_at_once(service):
    start_job(service, hang_at=2)
    worker = service.workers[0]
    family = worker.descendants()

    def has_ended():
        worker.send(signal.SIGTERM)
        return not worker.is_running

    wait_until(has_ended, "the worker to end", seconds=30)
    assert worker.stop() == -signal.SIGTERM
    wait_until(lambda: not any(map(is_alive, family)), "the trainer to die", seconds=30)
