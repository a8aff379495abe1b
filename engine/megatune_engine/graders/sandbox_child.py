"""The sandbox's process: reads its work from stdin, and answers on the pipe that its first argument names."""

import contextlib
import json
import math
import os
import resource
import shutil
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

_FILE_NAME = "<grader>"
_LONGEST_ERROR = 500


def main() -> None:
    pipe = Connection(int(sys.argv[1]), readable=False)
    if os.fork() == 0:
        pipe.close()
        _clean_up_after_the_caller(lifeline=int(sys.argv[2]))
    work = json.load(sys.stdin)
    _confine(work["memory_bytes"], work["file_bytes"])
    module = sys.modules["grader"] = ModuleType("grader")

    def load() -> dict[str, Any]:
        exec(compile(work["source"], _FILE_NAME, "exec"), vars(module))
        return {}

    def call(*arguments: Any) -> dict[str, Any]:
        reward = module.grade(*arguments)
        if not hasattr(reward, "__float__") or not math.isfinite(reward):
            raise TypeError(f"grade returned {reward!r}, which is not a finite number")
        return {"reward": float(reward)}

    _answer(pipe, load)
    for arguments in work["calls"]:
        _answer(pipe, call, *arguments)


def _clean_up_after_the_caller(lifeline: int) -> None:
    """A job that is cancelled is killed, and must leave neither an endless loop nor a folder behind."""
    folder, group = os.environ["TMPDIR"], os.getpgrp()
    try:
        os.read(lifeline, 1)
        os.setpgid(0, 0)
        os.killpg(group, signal.SIGKILL)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _confine(memory_bytes: int, file_bytes: int) -> None:
    limits = {resource.RLIMIT_AS: memory_bytes, resource.RLIMIT_FSIZE: file_bytes, resource.RLIMIT_CORE: 0}
    for limit, value in limits.items():
        with contextlib.suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(limit, (value, value))


def _answer(pipe: Connection, action: Callable[..., dict[str, Any]], *arguments: Any) -> None:
    try:
        reply = action(*arguments)
    except (Exception, SystemExit) as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILE_NAME
        ]
        place = f" at line {frames[-1].lineno}" if frames else ""
        reply = {"error": f"{type(error).__name__}{place}: {error}".removesuffix(": ")[:_LONGEST_ERROR]}
    pipe.send_bytes(json.dumps(reply).encode())


if __name__ == "__main__":
    main()
