"""What runs inside a job's process: the engine, with its reports sent to the worker."""

import os
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from megatune_core.processes.children import load
from megatune_engine.reports import Progress, Report

_SEND_SECONDS = 0.1


def run(
    worker: Connection, function: str, spec: object, folder: Path, compiled: Path, options: dict[str, Any]
) -> Any:
    """Call the engine's `function`, and send its reports to the worker.

    Training and evaluation come with `options`, and also get `should_stop`. A report costs the engine one append
    to a queue; another thread does the pickling and the waiting.
    """
    folder.mkdir()
    # By default the compilers' caches are in /tmp and the home folder, which a restart or a new container may empty.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled))
    os.environ.setdefault("TRITON_CACHE_DIR", str(compiled / "triton"))
    reports: SimpleQueue[Report] = SimpleQueue()
    over = threading.Event()
    sender = threading.Thread(target=_send, args=(reports, worker, over), name="reports")
    sender.start()
    try:
        if options:
            options = options | {"should_stop": _StopFlag(worker)}
        return load(function)(spec, folder=folder, report=reports.put, **options)
    finally:
        over.set()
        sender.join()


class _StopFlag:
    """The worker sends True to ask for a stop, and False to call it off."""

    def __init__(self, worker: Connection) -> None:
        self._worker = worker
        self._is_set = False

    def __call__(self) -> bool:
        while self._worker.poll():
            self._is_set = self._worker.recv()
        return self._is_set


def _send(reports: SimpleQueue[Report], worker: Connection, over: threading.Event) -> None:
    """Of each batch's progress reports, only the newest is worth sending."""
    is_last = False
    while not is_last:
        is_last = over.wait(_SEND_SECONDS)
        progress = None
        for _ in range(reports.qsize()):
            if isinstance(report := reports.get(), Progress):
                progress = report
            else:
                worker.send(report)
        if progress:
            worker.send(progress)
