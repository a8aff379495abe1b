"""Closing the window of a real terminal, with the real engine at work behind it."""

import re
import sys

import pytest

from megatune_core.settings import Settings
from testkit.client import Client, chat_rows, jsonl
from testkit.processes import is_alive, wait_until
from testkit.servers import answers
from testkit.terminals import TerminalProcess, in_a_shell
from tests.terminal import Terminal


@pytest.fixture
def megatune(tmp_path, monkeypatch, capsys, tiny_model_folder):
    megatune = Terminal(tmp_path, monkeypatch, capsys)
    megatune.set(MEGATUNE_MODELS_DIR=tiny_model_folder.parent, OMP_NUM_THREADS=1, TERM="xterm")
    return megatune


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


def assert_saved_at_its_last_step(shown, status):
    assert re.search(rf"Status +{status}", shown)
    assert re.search(r"step (\d+)/1,000,000.*ckpt-step-\1\b", shown, re.DOTALL)


def test_serve_saves_its_job_and_leaves_it_queued(megatune, tmp_path):
    with in_a_window("serve --port 0", tmp_path) as window:
        client = its_client()
        job_id = client.submit("tiny", max_steps=10**6)
        client.wait_for(job_id, "running", step=2)
        close(window)
    assert_saved_at_its_last_step(megatune(f"jobs show {job_id}").out, "queued")


def test_train_pauses_its_job(megatune, tmp_path):
    (tmp_path / "train.jsonl").write_bytes(jsonl(chat_rows()))
    with in_a_window("train train.jsonl --model tiny --max-steps 1000000", tmp_path) as window:
        client = its_client()
        (job,) = wait_until(lambda: client.get("/v1/fine_tuning/jobs")["data"], window.log.read_text)
        client.wait_for(job["id"], "running", step=2)
        close(window)
    assert_saved_at_its_last_step(megatune(f"jobs show {job['id']}").out, "paused")
