import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from megatune_core.processes import children
from megatune_core.processes.child_main import explain
from testkit.processes import ROOT, Process, is_alive, wait_until


def run(_, command):
    subprocess.run(command, check=True)


@pytest.fixture(autouse=True)
def _children_find_this_module(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_grandchildren_end_with_a_parent_that_dies_or_freezes(tmp_path, fate):
    code = """
import time
from megatune_core.processes.children import Child
child = Child("tests.core.processes.test_children:run", ["sleep", "1000"])
while True:
    child.allow_until(time.monotonic() + 2)
    time.sleep(0.05)
"""
    with Process([sys.executable, "-c", code], tmp_path / "log") as parent:
        wait_until(lambda: "sleep" in map(psutil.Process.name, parent.descendants()), "the grandchild")
        family = parent.descendants()
        parent.send(fate)
        wait_until(lambda: not any(map(is_alive, family)), "the family to end", seconds=30)


def test_a_child_past_its_deadline_is_gone():
    with closing(children.Child(f"{__name__}:run", ["sleep", "1000"])) as child:
        child.allow_until(time.monotonic())
        with pytest.raises(children.ChildDiedError, match="SIGKILL"):
            child.receive(timeout=60)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, "killed"), (signal.SIGTERM, "crashed")])
def test_a_program_that_the_engine_lost_to_a_signal_counts_as_its_own_death(number, code):
    error = explain(subprocess.CalledProcessError(-number, "the converter"))
    assert isinstance(error, children.ChildDiedError)
    assert (error.code, str(error)) == (code, f"lost the converter, which was killed by {number.name}.")
