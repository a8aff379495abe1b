import json
from pathlib import Path

import psutil
import pytest

from megatune_engine.errors import ConfigError
from megatune_engine.graders import sandbox
from megatune_engine.graders.environment import ToolResult, check_environment, running
from megatune_engine.spec import Environment
from testkit.processes import is_alive, wait_until

# Its one tool evaluates an expression.
CALCULATOR = Environment("""
import os, random, sqlite3, time
seen = []
def call(name, arguments, item, state):
    return eval(arguments["code"], globals(), {"name": name, "item": item, "state": state})
""")


def run(session, code):
    return session.call("python", json.dumps({"code": code}))


@pytest.fixture
def sessions():
    with running(CALCULATOR) as sessions:
        yield sessions


def test_state_lasts_for_one_rollout_and_may_hold_any_object(sessions):
    first, second = sessions.start({"n": 1}, 0), sessions.start({"n": 2}, 0)
    run(first, "[state.update(db=sqlite3.connect(':memory:')), seen.append(1), open('note', 'w').close()]")
    assert run(first, "state['db'].execute('select 6 * 7').fetchone()[0]") == ToolResult("42")
    report = "[name, item['n'], list(state), seen, os.listdir()]"
    assert json.loads(run(first, report).text) == ["python", 1, ["db"], [1], ["note"]]
    assert json.loads(run(second, report).text) == ["python", 2, [], [], []]


def test_random_numbers_follow_the_rollouts_seed(sessions):
    first, again, other = (run(sessions.start({}, seed), "random.random()") for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("1 / 0", "Error: ZeroDivisionError at line 5: division by zero"),
        ("None", "Error: TypeError: call returned None, and not the tool's result"),
        ("{1}", "Error: TypeError: Object of type set is not JSON serializable"),
        ("'x' * 100_001", "Error: ValueError: the result has 100,001 characters, and the limit is 100,000"),
        ("bytearray(3 << 30)", "Error: MemoryError at line 5"),
    ],
)
def test_a_failure_is_the_result_and_the_rollout_goes_on(code, text, sessions):
    session = sessions.start({}, 0)
    assert run(session, code) == ToolResult(text, failed=True)
    assert run(session, "'é' + chr(0xD800)") == ToolResult("é\ufffd")


def test_arguments_that_are_no_object_are_not_passed_on(sessions):
    assert sessions.start({}, 0).call("python", "[1]").text == "Error: The arguments must be a JSON object."


@pytest.mark.parametrize(
    ("code", "cause"), [("time.sleep(600)", "took more than"), ("os._exit(1)", "ended before")]
)
def test_a_call_that_hangs_or_crashes_costs_no_other_rollout(code, cause, sessions, monkeypatch):
    lost, other = sessions.start({}, 0), sessions.start({}, 0)
    run(other, "state.setdefault('kept', 1)")
    process = psutil.Process(int(run(lost, "os.getpid()").text))
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "CALL_SECONDS", 0.2 if "sleep" in code else 60)
        assert cause in run(lost, code).text
    wait_until(lambda: not is_alive(process), "the lost process to end")
    assert run(lost, "1").text.startswith("Error: An earlier call ended the environment.")
    assert run(other, "state['kept']") == ToolResult("1")


def test_a_closed_session_s_process_ends(sessions):
    session = sessions.start({}, 0)
    process = psutil.Process(int(run(session, "os.getpid()").text))
    sessions.start({}, 0)  # a later fork must not hold its pipe open
    session.close()
    wait_until(lambda: not is_alive(process), "the rollout's process to end")


def test_it_sees_no_secret_and_leaves_nothing_behind(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    with running(CALCULATOR) as sessions:
        variables, folder, pid = json.loads(
            run(sessions.start({}, 0), "[list(os.environ), os.getcwd(), os.getpid()]").text
        )
        process = psutil.Process(pid)
    assert "HF_TOKEN" not in variables
    assert not Path(folder).exists()
    wait_until(lambda: not is_alive(process), "the rollout's process to end")


def test_one_that_cannot_load_is_refused():
    broken = Environment("import no_such_library\n" + CALCULATOR.source)
    with pytest.raises(ConfigError, match=r"cannot be loaded.*line 1.*no_such_library"), running(broken):
        pass


@pytest.mark.parametrize(
    ("source", "allowed", "cause"),
    [
        (CALCULATOR.source, False, "MEGATUNE_ALLOW_PYTHON_GRADERS"),
        ("def call(name, arguments): pass", True, r"call\(name, arguments, item, state\)"),
        ("x = 1\ndef call(", True, "line 2"),
    ],
)
def test_a_source_is_checked_without_running_it(source, allowed, cause):
    with pytest.raises(ConfigError, match=cause):
        check_environment(Environment(source), allow_python=allowed)
