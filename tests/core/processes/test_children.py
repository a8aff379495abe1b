import signal
import sys
import time
from contextlib import closing

import psutil
import pytest

from megatune_core.processes import children
from testkit.processes import Process, is_alive, wait_until


def test_a_result_comes_back():
    assert children.call("builtins:int", "ff", base=16, timeout=60) == 255


def test_an_engine_error_keeps_its_code_and_field():
    with pytest.raises(children.ChildError, match="n_epochs must be") as raised:
        children.call("megatune_engine.spec:Hyperparameters", n_epochs=0, timeout=60)
    error = raised.value
    assert (error.code, error.param, error.by_input) == ("invalid_configuration", "n_epochs", True)


def test_a_death_is_named():
    with pytest.raises(children.ChildError, match="killed by SIGABRT"):
        children.call("os:abort", timeout=60)


def test_a_slow_child_is_given_up():
    with pytest.raises(children.ChildError, match="did not finish"):
        children.call("time:sleep", 1000, timeout=0.1)


def test_a_child_that_nobody_waits_for_is_given_up():
    with pytest.raises(children.ChildError, match="Nobody waits"):
        children.call("time:sleep", 1000, timeout=1000, wanted=iter([True, False]).__next__)


def test_the_engine_gets_the_hub_token_and_no_other_secret(monkeypatch):
    secrets = ["HF_TOKEN", "MEGATUNE_DATABASE_URL", "MEGATUNE_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD"]
    for name in secrets:
        monkeypatch.setenv(name, "secret")
    environment = children.call("subprocess:getoutput", "env", timeout=60)
    assert [name for name in secrets if f"{name}=" in environment] == ["HF_TOKEN"]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_grandchildren_end_with_a_parent_that_dies_or_freezes(tmp_path, fate):
    code = """
import time
from megatune_core.processes.children import Child
child = Child("megatune_core.processes.child_main:call", "os:system", ["sleep 1000"], {})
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
    with closing(
        children.Child("megatune_core.processes.child_main:call", "time:sleep", [1000], {})
    ) as child:
        child.allow_until(time.monotonic())
        with pytest.raises(children.ChildDiedError, match="SIGKILL"):
            child.receive(timeout=60)
