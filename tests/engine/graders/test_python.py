import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from megatune_engine.errors import ConfigError
from megatune_engine.graders import Completion, GradingContext, parse_grader, sandbox
from testkit.processes import ROOT, is_alive, wait_until


def python_grader(source):
    return parse_grader({"type": "python", "source": source}, allow_python=True)


def grade(source, *replies, item=None):
    completions = [Completion.of_text(item or {}, reply) for reply in replies]
    return python_grader(source).grade(completions, GradingContext({}, "cpu"))


def test_it_sees_the_sample_and_the_item_and_may_print():
    source = "def grade(sample, item):\n print('x' * 10**6)\n return sample['output_json']['n'] * item['by']"
    assert [g.reward for g in grade(source, '{"n": 2}', '{"n": 3}', item={"by": 0.5})] == [1, 1.5]


def test_one_bad_call_costs_only_its_own_grade(monkeypatch):
    monkeypatch.setattr(sandbox, "CALL_SECONDS", 3)
    source = "import os, time\ndef grade(sample, item):\n return eval(sample['output_text'])"
    faults = {
        "1 / 0": "ZeroDivisionError at line 3",
        "'high'": "not a finite number",
        "float('nan')": "not a finite number",
        "len(bytearray(3 << 30))": "MemoryError",
        "os._exit(1)": "process ended",
        "time.sleep(600)": "more than 3 seconds",
    }
    grades = grade(source, *(reply for fault in faults for reply in (fault, "True")))
    for failed, words in zip(grades[::2], faults.values(), strict=True):
        assert (failed.reward, failed.failure) == (0, "python_runtime")
        assert words in failed.error
    assert [(g.reward, g.error) for g in grades[1::2]] == [(1, None)] * len(faults)


def test_a_script_that_cannot_load_fails_every_reply_with_the_cause():
    grades = grade("import no_such_library\ndef grade(sample, item): return 1", "a", "b")
    assert ["ModuleNotFoundError at line 1" in g.error for g in grades] == [True, True]


def test_the_environment_is_not_inherited(monkeypatch):
    monkeypatch.setenv("MEGATUNE_API_KEY", "made-up")
    (result,) = grade("import os\ndef grade(sample, item): return 2 + ('MEGATUNE_API_KEY' in os.environ)", "")
    assert result.reward == 2


def test_processes_that_it_starts_end_with_it():
    (result,) = grade("import subprocess\ndef grade(s, i): return subprocess.Popen(['sleep', '600']).pid", "")
    assert result.error is None
    with suppress(psutil.NoSuchProcess):
        sleep = psutil.Process(int(result.reward))
        wait_until(lambda: not is_alive(sleep), "it to end", seconds=30)


def test_a_job_that_is_killed_while_it_grades_leaves_no_process_and_no_folder(tmp_path):
    source = "def grade(s, i):\n open('notes', 'w').close()\n while True: pass"
    code = f"from tests.engine.graders.test_python import grade; grade({source!r}, '')"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=environment) as job:
        wait_until(lambda: list(tmp_path.glob("*/notes")), "the grader to run")
        family = psutil.Process(job.pid).children(recursive=True)
        job.kill()
    wait_until(lambda: not any(map(is_alive, family)), "the grader to end", seconds=30)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("source", "words"),
    [("def grade(sample, item:", "line 1"), ("def grade(sample): pass", "grade"), ("x = 1", "must define")],
)
def test_a_script_is_checked_without_running_it(source, words):
    with pytest.raises(ConfigError, match=words):
        python_grader(source)


def test_only_fields_that_are_always_read_are_required():
    source = """
def grade(sample, row):
    target = int(row["target"])
    bonus = row["bonus"] if "bonus" in row else 0
    if target:
        return row["maybe"]
"""
    assert python_grader(source).item_fields == {"target"}
