import os
import signal
import sys

import httpx
import psutil
import pytest

from megatune_cli import embedded
from megatune_core.settings import Settings
from testkit.client import JOBS, Client
from testkit.processes import Process, is_alive, wait_until
from testkit.servers import answers


@pytest.fixture
def settings(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MEGATUNE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MEGATUNE_DATA_DIR", str(tmp_path / "data"))
    return Settings()


def serve(settings, log, **options):
    command = [sys.executable, "-c", "from megatune_cli.embedded import serve; serve(port=0)"]
    return Process(
        command, log, lambda: (url := settings.local_url()) and answers(f"{url}/healthz"), **options
    )


def wait_for_worker(client, other_than=None):
    def ids():
        return [worker["id"] for worker in client.get("/v1/workers")["data"] if worker["id"] != other_than]

    return wait_until(ids, "a worker")[0]


def test_serve_makes_a_key_restarts_its_worker_and_leaves_nothing_when_killed(settings, tmp_path):
    with serve(settings, tmp_path / "log") as server:
        assert settings.client_key() in server.log.read_text()
        with embedded.running_service() as found:
            assert found == (settings.local_url(), settings.client_key())

        second = serve(settings, tmp_path / "second.log").start()
        wait_until(lambda: not second.is_running, "the second to give up")
        assert f"already running on {settings.data_dir}" in second.log.read_text()

        first = wait_for_worker(client := Client(*found))
        next(
            child for child in psutil.Process(server.pid).children() if "megatune_worker" in child.cmdline()
        ).kill()
        wait_for_worker(client, other_than=first)
        family = server.descendants()
    wait_until(lambda: not any(map(is_alive, family)), "its children to end")
    assert settings.local_url() is None


def test_serve_needs_no_redis_and_an_open_stream_does_not_block_its_end(
    settings, tmp_path, tiny_model_folder
):
    environment = os.environ | {"PATH": "", "MEGATUNE_MODELS_DIR": str(tiny_model_folder.parent)}
    with serve(settings, tmp_path / "log", env=environment) as server:
        client = Client(settings.local_url(), settings.client_key())
        job_id = client.submit("tiny")
        client.wait_for(job_id, "running")
        client.post(f"{JOBS}/{job_id}/pause")
        with client.http.stream("GET", f"{JOBS}/{job_id}/stream"):
            family = server.descendants()
            assert server.stop(signal.SIGTERM) == 0
    assert not any(map(is_alive, family))
    assert (settings.data_dir / "broker.db").exists()
    assert "Traceback" not in server.log.read_text()


def test_a_service_started_for_a_block_ends_with_it(settings):
    with embedded.running_service(worker=False) as (url, key):
        assert Client(url, key).get("/v1/workers")["data"] == []
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{url}/healthz", trust_env=False)
    assert key not in (settings.data_dir / "service.log").read_text()
