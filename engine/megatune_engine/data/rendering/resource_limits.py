"""Limits the time and memory of one rendering.

Jinja's sandbox keeps a template from Python's objects, but lets it loop for ever or ask for a terabyte of spaces.
"""

import functools
import os
import resource
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_CHECK_SECONDS = 0.25
_deadlines: list[float] = []  # that of the rendering in progress, if any, in the main thread's CPU time


class OutOfTime(BaseException):
    """Not an `Exception`, which Jinja catches and ignores while it works out constants."""


@contextmanager
def resource_limits(seconds: float, memory_bytes: int) -> Iterator[None]:
    """Raises OutOfTime or MemoryError inside the block. Only in the main thread, which alone gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _install_handler()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = _data_bytes() + memory_bytes
    _deadlines.append(time.thread_time() + seconds)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted if soft < 0 else min(soft, wanted), hard))
        signal.setitimer(signal.ITIMER_VIRTUAL, _CHECK_SECONDS, _CHECK_SECONDS)
        yield
    finally:
        _deadlines.clear()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


@functools.cache
def _install_handler() -> None:
    def check_deadline(*_: object) -> None:
        # The timer counts the time of every thread, and a job's optimizer may keep dozens busy.
        if _deadlines and time.thread_time() > _deadlines[0]:
            raise OutOfTime

    signal.signal(signal.SIGVTALRM, check_deadline)


def _data_bytes() -> int:
    """The same as psutil's `memory_info().data`, whose cost would add almost half to a short rendering."""
    descriptor = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return int(os.read(descriptor, 256).split()[5]) * resource.getpagesize()
    finally:
        os.close(descriptor)
