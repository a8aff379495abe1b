import gzip
import threading
from dataclasses import replace

import pytest

from megatune_core.db.schema import migrate
from megatune_core.db.tables import File
from megatune_core.jobs.checks import validation
from megatune_core.jobs.scheduling.lifecycle import CRASH_CAP
from megatune_core.processes import work
from megatune_core.service import Service
from megatune_core.settings import load_settings
from testkit.client import chat_rows, jsonl


@pytest.fixture
def service(tmp_path):
    service = Service(load_settings(tmp_path))
    migrate(service.db)
    yield service
    service.forks.close()
    service.db.close()


def time_out(service, monkeypatch):
    monkeypatch.setattr(work, "SYNTAX_CHECK", replace(work.SYNTAX_CHECK, seconds=0))


def lose_the_storage(service, monkeypatch):
    monkeypatch.setattr(service.storage, "_root", "/nowhere")


@pytest.fixture
def check(service, tmp_path):
    """Checks a good file, and returns its row."""
    file = File(id="file-1", project="p", filename="a.gz", purpose="fine-tune", bytes=1, status="uploaded")
    (tmp_path / "a.gz").write_bytes(gzip.compress(jsonl(chat_rows(1000))) * 50)
    service.storage.put(tmp_path / "a.gz", file.key)
    with service.db.write() as session:
        session.add(file)

    def check():
        validation.check_file(service, threading.Event(), "p", file.id)
        return service.db.find(File, "p", file.id)

    return check


@pytest.mark.parametrize("fault", [time_out, lose_the_storage])
def test_a_passing_fault_leaves_a_good_file_to_be_checked_again(service, check, monkeypatch, fault):
    with monkeypatch.context() as patches:
        fault(service, patches)
        waiting = check()
    assert waiting.status == "uploaded"
    assert waiting.status_details.startswith("Not checked yet.")
    assert waiting.status_details.endswith("Trying again in 15 seconds.")
    with service.db.read() as session:
        assert session.execute(validation.UNCHECKED_FILES).all() == []
    checked = check()
    assert (checked.status, checked.status_details) == ("processed", None)


def test_a_file_whose_check_keeps_crashing_is_given_up(service, check, monkeypatch):
    monkeypatch.setattr(work, "SYNTAX_CHECK", replace(work.SYNTAX_CHECK, function="builtins:len"))
    assert [check().status for _ in range(CRASH_CAP)] == ["uploaded"] * (CRASH_CAP - 1) + ["error"]
