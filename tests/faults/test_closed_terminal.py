"""Closing the window of a real terminal, with the real engine at work behind it."""

import sys

import pytest

from megatune_cli.embedded import running_service
from megatune_core.settings import Settings
from testkit.client import JOBS, Client, chat_rows, jsonl
from testkit.processes import is_alive, wait_until
from testkit.servers import answers
from testkit.terminals import TerminalProcess, in_a_shell
from tests.terminal import Terminal


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch, capsys, tiny_model_folder):
    Terminal(tmp_path, monkeypatch, capsys).set(
        MEGATUNE_MODELS_DIR=tiny_model_folder.parent, OMP_NUM_THREADS=1, TERM="xterm"
    )


def in_a_window(command, folder):
    def is_serving():
        return (url := Settings().local_url()) and answers(f"{url}/healthz")

    shell = in_a_shell([sys.executable, "-m", "megatune_cli", *command.split()])
    return TerminalProcess(shell, folder / "window.log", is_serving)


def its_client():
    return Client(Settings().local_url(), Settings().client_key())


def close(window):
    family = window.descendants()
    window.close_window()
    wait_until(lambda: not any(map(is_alive, family)), lambda: list(filter(is_alive, family)))


def assert_saved_at_its_last_step(job_id, status):
    with running_service(worker=False) as address:
        client = Client(*address)
        job, checkpoint = client.job(job_id), client.checkpoints(job_id)[0]
    assert (job["status"], job["step"]) == (status, checkpoint["step_number"])


def test_serve_saves_its_job_and_leaves_it_queued(tmp_path):
    with in_a_window("serve --port 0", tmp_path) as window:
        client = its_client()
        job_id = client.submit("tiny", max_steps=10**6)
        client.wait_for(job_id, "running", step=2)
        close(window)
    assert_saved_at_its_last_step(job_id, "queued")


def test_train_pauses_its_job(tmp_path):
    (tmp_path / "train.jsonl").write_bytes(jsonl(chat_rows()))
    with in_a_window("train train.jsonl --model tiny --max-steps 1000000", tmp_path) as window:
        client = its_client()
        (job,) = wait_until(lambda: client.get(JOBS)["data"], window.log.read_text)
        client.wait_for(job["id"], "running", step=2)
        close(window)
    assert_saved_at_its_last_step(job["id"], "paused")
