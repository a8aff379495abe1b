import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest
from tenacity import wait_none

from megatune_cli import downloads
from testkit.client import CHECKPOINTS
from testkit.loopback import serving


@pytest.fixture(scope="module")
def project(toy_service):
    return toy_service.new_project()


@pytest.fixture(scope="module")
def job(project):
    return project.train(checkpoint_interval=2)


@pytest.fixture(scope="module")
def weights(project, job):
    return weights_of(project, project.checkpoints(job["id"])[0])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def weights_of(project, checkpoint):
    return project.http.get(f"{CHECKPOINTS}/{checkpoint['id']}/files/model.safetensors").content


@contextmanager
def relay(url, *, cut_after, drop=None):
    """A network that drops each connection after so many bytes of replies, or at a request that holds `drop`.

    Yields its URL and what was asked.
    """
    target, asked = httpx.URL(url), bytearray()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((target.host, target.port)) as service, suppress(OSError):
                threading.Thread(target=self.forward, args=[service], daemon=True).start()
                room = cut_after
                while room and (data := service.recv(room)):
                    self.request.sendall(data)
                    room -= len(data)

        def forward(self, service):
            with suppress(OSError):
                while data := self.request.recv(65536):
                    asked.extend(data)
                    if drop and drop in data:
                        break
                    service.sendall(data)
                service.shutdown(socket.SHUT_RDWR)

    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)) as server:
        yield f"http://127.0.0.1:{server.server_address[1]}", asked


def test_a_job_a_checkpoint_and_an_ft_name_each_find_their_files(megatune, project, job, weights, tmp_path):
    final, earlier = project.checkpoints(job["id"])[:2]
    assert weights_of(project, earlier) != weights
    for name, checkpoint in [
        (job["id"], final),
        (earlier["id"], earlier),
        (earlier["fine_tuned_model_checkpoint"], earlier),
    ]:
        assert megatune(f"download {name} --json").json["folder"] == checkpoint["id"]
        assert (tmp_path / checkpoint["id"] / "model.safetensors").read_bytes() == weights_of(
            project, checkpoint
        )


def test_a_download_resumes_from_an_earlier_run_and_through_dropped_connections(
    megatune, project, job, weights, folder
):
    (folder / "model.safetensors.partial").write_bytes(weights[:100])
    with relay(project.url, cut_after=4000) as (url, asked):
        megatune.set(MEGATUNE_URL=url)
        megatune(f"download {job['id']} -o model")

    assert (folder / "model.safetensors").read_bytes() == weights
    assert not list(folder.glob("*.partial"))
    assert b"Range: bytes=100-" in asked
    assert asked.count(b"Range:") == asked.count(b"model.safetensors HTTP") > 1


def test_only_attempts_that_bring_no_new_bytes_count_against_a_download(
    megatune, project, job, weights, folder, monkeypatch
):
    monkeypatch.setattr(downloads, "_BACKOFF", wait_none())
    with relay(project.url, cut_after=1000) as (url, asked):
        megatune.set(MEGATUNE_URL=url)
        megatune(f"download {project.checkpoints(job['id'])[0]['id']} -o model")
    assert (folder / "model.safetensors").read_bytes() == weights
    assert asked.count(b"model.safetensors HTTP") > 6


def test_a_download_that_gets_nothing_gives_up_and_says_how_to_go_on(megatune, project, job, monkeypatch):
    monkeypatch.setattr(downloads, "_BACKOFF", wait_none())
    with relay(project.url, cut_after=10**6, drop=b"model.safetensors HTTP") as (url, asked):
        megatune.set(MEGATUNE_URL=url)
        assert "Download again" in megatune(f"download {job['id']} -o model", exits=3).err
    assert asked.count(b"model.safetensors HTTP") == 6


def test_a_download_that_broke_off_midway_also_gets_six_more_tries(megatune, project, job, monkeypatch):
    monkeypatch.setattr(downloads, "_BACKOFF", wait_none())
    with relay(project.url, cut_after=4000, drop=b"Range:") as (url, asked):
        megatune.set(MEGATUNE_URL=url)
        megatune(f"download {job['id']} -o model", exits=3)
    assert asked.count(b"Range:") == 6


@pytest.mark.parametrize("size", [100, 6400, 9999])
@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.partial"])
def test_damaged_bytes_are_replaced_and_sound_files_are_left_alone(
    megatune, job, weights, folder, name, size
):
    (folder / "config.json").write_text("{}")
    written = (folder / "config.json").stat().st_ino
    (folder / name).write_bytes(b"x" * size)

    megatune(f"download {job['id']} -o model")

    assert (folder / "model.safetensors").read_bytes() == weights
    assert (folder / "config.json").stat().st_ino == written


def test_a_file_that_is_damaged_in_storage_never_takes_its_name(megatune, project, toy_service, folder):
    job_id = project.train(seed=2)["id"]
    (stored,) = toy_service.settings.data_dir.glob(f"storage/**/{job_id}/**/model.safetensors")
    stored.write_bytes(stored.read_bytes()[::-1])

    assert "SHA-256" in megatune(f"download {job_id} -o model", exits=1).err
    assert not list(folder.glob("model.safetensors*"))


def test_only_an_earlier_model_is_overwritten(megatune, job, weights, folder):
    (folder / "config.json").write_text("something else")
    assert "would be overwritten" in megatune(f"download {job['id']} -o model", exits=2).err
    assert (folder / "config.json").read_text() == "something else"

    (folder / "adapter_model.safetensors").touch()
    assert "may be loaded instead: adapter_model" in megatune(f"download {job['id']} -o model").err
    assert (folder / "model.safetensors").read_bytes() == weights
