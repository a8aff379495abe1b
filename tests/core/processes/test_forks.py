import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from megatune_core.processes.children import ChildError
from megatune_core.processes.forks import Forks, Requester
from megatune_core.processes.work import Work
from testkit.processes import is_alive, wait_until

PATIENT = Requester("one", lambda: None)


@pytest.fixture(scope="module")
def forks():
    with closing(Forks()) as forks:
        yield forks


def work(function, seconds=60, size=10**8):
    return Work("The work", function, (), seconds, size)


def running(*command):
    family = psutil.Process().children(recursive=True)
    return [
        each for each in family if is_alive(each) and each.as_dict(["cmdline"])["cmdline"] == list(command)
    ]


def test_a_result_comes_back(forks):
    assert forks.call(work("builtins:int"), PATIENT, "ff", base=16) == 255


def test_an_engine_error_keeps_its_code_and_field(forks):
    with pytest.raises(ChildError, match="n_epochs must be") as raised:
        forks.call(work("megatune_engine.spec:Hyperparameters"), PATIENT, n_epochs=0)
    error = raised.value
    assert (error.code, error.param, error.by_input) == ("invalid_configuration", "n_epochs", True)


def test_a_death_is_named(forks):
    with pytest.raises(ChildError, match="The work failed: its process was killed by SIGABRT"):
        forks.call(work("os:abort"), PATIENT)


def test_work_that_never_releases_the_interpreter_ends_at_its_deadline(forks):
    with pytest.raises(ChildError, match="did not finish") as raised:
        forks.call(work("re:match", seconds=0.2), PATIENT, "(a+)+$", "a" * 100 + "!")
    assert raised.value.code == "timeout"


def test_work_ends_at_its_memory_limit(forks):
    hoard = "import time; hoard = b'x' * 3 * 10**8; time.sleep(1000)"
    with pytest.raises(ChildError, match=r"more than 0\.1 GB") as raised:
        forks.call(work("builtins:exec"), PATIENT, hoard)
    assert raised.value.code == "too_large"


def test_work_that_nobody_waits_for_ends_with_all_that_it_started(forks):
    started = []

    def watch():
        started.extend(running("sleep", "1001"))
        if started:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        forks.call(work("subprocess:run"), Requester("one", watch), ["sleep", "1001"])
    wait_until(lambda: not any(map(is_alive, started)), "it to end", seconds=30)


def test_a_project_that_asks_for_several_things_at_once_gives_way_to_another(forks, monkeypatch):
    monkeypatch.setattr("megatune_core.processes.forks._CROWDING_SECONDS", 1000)

    def niceness(project):
        return forks.call(work("os:nice"), Requester(project, lambda: None), 0)

    alone = niceness("one")
    with ThreadPoolExecutor() as pool:
        pool.submit(forks.call, work("subprocess:run"), PATIENT, ["sleep", "1002"])
        (sleep,) = wait_until(lambda: running("sleep", "1002"), "the first process")
        second, others = niceness("one"), niceness("two")
        sleep.kill()
    assert os.nice(0) < alone == others < second == niceness("one")


def test_a_server_that_was_killed_is_replaced(forks):
    server = psutil.Process(
        forks.call(work("builtins:eval"), PATIENT, "__import__('psutil').Process().parent().ppid()")
    )
    server.kill()
    wait_until(lambda: not is_alive(server), "the server to die")
    assert forks.call(work("builtins:abs"), PATIENT, -1) == 1


def test_the_engine_gets_the_hub_token_and_no_other_secret(monkeypatch):
    secrets = ["HF_TOKEN", "MEGATUNE_DATABASE_URL", "MEGATUNE_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD"]
    for name in secrets:
        monkeypatch.setenv(name, "secret")
    with closing(Forks()) as forks:
        environment = forks.call(work("subprocess:getoutput"), PATIENT, "env")
    assert [name for name in secrets if f"{name}=" in environment] == ["HF_TOKEN"]
