import pytest

from testkit.client import chat_rows, jsonl
from testkit.service import run_service
from tests.terminal import Terminal


@pytest.fixture(scope="package")
def toy_service(tmp_path_factory):
    with run_service(tmp_path_factory.mktemp("cli"), toy=True) as service:
        yield service


@pytest.fixture
def project(toy_service):
    return toy_service.new_project()


@pytest.fixture
def terminal(tmp_path, monkeypatch, capsys):
    """In an empty folder, with an empty data folder and no service."""
    return Terminal(tmp_path, monkeypatch, capsys)


@pytest.fixture
def megatune(terminal, project):
    """The same, pointed at a project of its own on a running service."""
    terminal.set(MEGATUNE_URL=project.url, MEGATUNE_API_KEY=project.api_key)
    return terminal


@pytest.fixture
def data_file(tmp_path):
    """Writes a training file. Its keywords script the toy trainer."""

    def write(**script):
        (tmp_path / "train.jsonl").write_bytes(jsonl(chat_rows(toy=script)))
        return "train.jsonl"

    return write
