"""Calls a `grade` function in another process, with limits on time and memory and an empty environment.

This contains accidents. It is no defence against hostile code, which runs as the same user.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.grades import Failure, Grade, GradingError

START_SECONDS = 60.0
CALL_SECONDS = 10.0
MEMORY_BYTES = 2 << 30
FILE_BYTES = 1 << 30

_CHILD = Path(__file__).with_name("sandbox_child.py")


def call_in_sandbox(
    source: str, calls: Sequence[Sequence[Any]], context: GradingContext, *, failure: Failure
) -> list[Grade]:
    """Grade each list of arguments. A call that hangs or crashes costs only its own grade."""
    grades: list[Grade] = []
    while len(grades) < len(calls):
        remaining = calls[len(grades) :]
        with _started(source, remaining) as pipe:
            if error := _receive(pipe, START_SECONDS).get("error"):
                return grades + [GradingError(error, failure).as_grade()] * len(remaining)
            for _ in remaining:
                reply = _receive(pipe, CALL_SECONDS)
                error = reply.get("error")
                grades.append(GradingError(error, failure).as_grade() if error else Grade(reply["reward"]))
                context.progress(len(grades), len(calls))
                if reply.get("lost"):
                    break
    return grades


def loading_error(source: str) -> str | None:
    with _started(source, []) as pipe:
        return _receive(pipe, START_SECONDS).get("error")


@contextlib.contextmanager
def _started(source: str, calls: Sequence[Sequence[Any]]) -> Iterator[Connection]:
    ours, theirs = Pipe(duplex=False)
    lifeline, held = Pipe(duplex=False)  # never written to: it closes when this process ends, however it does
    with (
        ours,
        held,
        tempfile.TemporaryDirectory(prefix="megatune-grader-", ignore_cleanup_errors=True) as folder,
    ):
        work = {"source": source, "calls": calls, "memory_bytes": MEMORY_BYTES, "file_bytes": FILE_BYTES}
        with theirs, lifeline, tempfile.TemporaryFile("w+", dir=folder) as stdin:
            json.dump(work, stdin, default=str)
            stdin.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", str(_CHILD), str(theirs.fileno()), str(lifeline.fileno())],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), lifeline.fileno()],
                cwd=folder,
                env=_environment(folder),
                process_group=0,
            )
        try:
            yield ours
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
            process.wait()


def _environment(folder: str) -> dict[str, str]:
    return {
        "HOME": folder,
        "TMPDIR": folder,
        "PATH": os.defpath,
        "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path)),
        "PYTHONHASHSEED": "0",  # so that the order of a set cannot change a reward
        "PYTHONUTF8": "1",
        "OMP_NUM_THREADS": "1",  # BLAS reserves address space for each thread, which the limit counts
    }


def _receive(pipe: Connection, seconds: float) -> dict[str, Any]:
    if not pipe.poll(seconds):
        return {"error": f"The grader took more than {seconds:g} seconds.", "lost": True}
    try:
        return json.loads(pipe.recv_bytes())
    except EOFError:
        return {"error": "The grader's process ended before it gave a reward.", "lost": True}
