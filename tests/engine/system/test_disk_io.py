import threading
from functools import partial

import pytest

from megatune_engine.system.disk_io import IoTask, run_tasks

HUGE = 2**40


def test_small_tasks_run_together_even_beside_a_huge_one():
    meeting = threading.Barrier(3, timeout=60)

    def meet(result):
        meeting.wait()
        return result

    assert run_tasks([IoTask(partial(meet, peak), peak) for peak in (1, HUGE, 2)]) == [1, HUGE, 2]


def test_two_huge_tasks_never_run_together_and_none_starts_after_a_failure():
    second_started = threading.Event()

    def fail():
        second_started.wait(0.2)
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        run_tasks([IoTask(fail, HUGE), IoTask(second_started.set, HUGE)])
    assert not second_started.is_set()
