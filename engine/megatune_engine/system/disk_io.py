"""Disk work: on a few threads, in bounded memory, with one count of its progress, and synced at its end."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from megatune_engine.reports import Phase, Progress, Reporter

T = TypeVar("T")

_THREADS = 16  # with fewer, a fast disk idles while they all hash or convert what they have read
_SPARE_BYTES = 2**30  # what running tasks may hold between them, the largest one apart


@dataclass(frozen=True)
class IoTask(Generic[T]):
    run: Callable[[], T]
    peak_bytes: int


def run_tasks(tasks: Sequence[IoTask[T]]) -> list[T]:
    """Returns the results in order. After a failure no task starts, and those that run are waited for."""
    futures: list[Future[T]] = []
    running: dict[Future[T], int] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        for task in tasks:
            while _is_too_much([*running.values(), task.peak_bytes]):
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    future.result()
                    del running[future]
            futures.append(pool.submit(task.run))
            running[futures[-1]] = task.peak_bytes
    return [future.result() for future in futures]


def _is_too_much(peaks: list[int]) -> bool:
    return len(peaks) > _THREADS or sum(peaks) - max(peaks) > _SPARE_BYTES


class ProgressCounter:
    """Counts the bytes that several threads get through, and calls `report` from one at a time."""

    def __init__(self, report: Reporter, phase: Phase, total: int) -> None:
        self._report = report
        self._phase = phase
        self._total = total
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            self._report(Progress(self._phase, self._done, self._total))


def sync_to_disk(*paths: Path) -> None:
    """Files or folders. Afterwards they would survive a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
