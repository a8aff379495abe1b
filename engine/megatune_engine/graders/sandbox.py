"""Runs users' Python in another process, with limits on time and memory and an empty environment.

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
from typing import Any, Literal

from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.grades import Failure, Grade, GradingError

START_SECONDS = 60.0
CALL_SECONDS = 10.0
MEMORY_BYTES = 2 << 30
FILE_BYTES = 1 << 30
RESULT_CHARS = 100_000  # the longest result of a tool call

Role = Literal["grader", "environment"]

_CHILD = Path(__file__).with_name("sandbox_child.py")


def call_in_sandbox(
    source: str, calls: Sequence[Sequence[Any]], context: GradingContext, *, failure: Failure
) -> list[Grade]:
    """Grade each list of arguments. A call that hangs or crashes costs only its own grade."""
    grades: list[Grade] = []
    while len(grades) < len(calls):
        remaining = calls[len(grades) :]
        with started(source, "grader", remaining) as pipe:
            if error := receive(pipe, START_SECONDS, "grader").get("error"):
                return grades + [GradingError(error, failure).as_grade()] * len(remaining)
            for _ in remaining:
                reply = receive(pipe, CALL_SECONDS, "grader")
                error = reply.get("error")
                grades.append(GradingError(error, failure).as_grade() if error else Grade(reply["reward"]))
                context.progress(len(grades), len(calls))
                if reply.get("lost"):
                    break
    return grades


def loading_error(source: str) -> str | None:
    """Why a grader's `source` cannot be loaded, or None if it can."""
    with started(source, "grader") as pipe:
        return receive(pipe, START_SECONDS, "grader").get("error")


@contextlib.contextmanager
def started(source: str, role: Role, calls: Sequence[Sequence[Any]] = ()) -> Iterator[Connection]:
    """The process first answers whether `source` loaded. See `sandbox_child` for what follows."""
    ours, theirs = Pipe()
    # Nothing is written to this pipe. It closes when this process ends, even by SIGKILL, and the child then cleans up.
    lifeline, held = Pipe(duplex=False)
    with (
        ours,
        held,
        tempfile.TemporaryDirectory(prefix=f"megatune-{role}-", ignore_cleanup_errors=True) as folder,
    ):
        limits = {"memory_bytes": MEMORY_BYTES, "file_bytes": FILE_BYTES, "result_chars": RESULT_CHARS}
        work = {"source": source, "role": role, "calls": calls, **limits}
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


def receive(pipe: Connection, seconds: float, role: Role) -> dict[str, Any]:
    """The process's next answer. If it hung or ended, that is an error marked `lost`, and no more will come."""
    if not pipe.poll(seconds):
        return {"error": f"The {role} took more than {seconds:g} seconds.", "lost": True}
    try:
        return json.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        wanted = "reward" if role == "grader" else "result"
        return {"error": f"The {role}'s process ended before it gave a {wanted}.", "lost": True}
