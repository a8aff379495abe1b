"""The sandbox's process: reads its work from stdin, and answers on the pipe that its first argument names.

A grader answers each of its calls in turn. An environment waits to be handed a pipe for each rollout, and serves that
rollout's calls in a fork.
"""

import contextlib
import json
import math
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from types import ModuleType
from typing import Any, NoReturn

_FILE_NAME = "<source>"
_LONGEST_ERROR = 500


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    if os.fork() == 0:
        pipe.close()
        _clean_up_after_the_caller(lifeline=int(sys.argv[2]))
    work = json.load(sys.stdin)
    _confine(work["memory_bytes"], work["file_bytes"])
    module = sys.modules[work["role"]] = ModuleType(work["role"])

    def load() -> dict[str, Any]:
        exec(compile(work["source"], _FILE_NAME, "exec"), vars(module))
        return {}

    _answer(pipe, load)
    for arguments in work["calls"]:
        _answer(pipe, _grade, module, *arguments)
    while work["role"] == "environment":
        with Connection(recv_handle(pipe)) as rollout:
            if os.fork() == 0:
                pipe.close()
                _serve_rollout(rollout, module, work["result_chars"])


def _grade(module: ModuleType, *arguments: Any) -> dict[str, Any]:
    reward = module.grade(*arguments)
    if not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise TypeError(f"grade returned {reward!r}, which is not a finite number")
    return {"reward": float(reward)}


def _serve_rollout(pipe: Connection, module: ModuleType, longest: int) -> NoReturn:
    """Answer one rollout's calls until its pipe is closed. It has its own folder and its own seed for `random`."""
    state: dict[str, Any] = {}

    def call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if (result := module.call(name, arguments, rollout_input["item"], state)) is None:
            raise TypeError("call returned None, and not the tool's result")
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        if len(text) > longest:
            raise ValueError(f"the result has {len(text):,} characters, and the limit is {longest:,}")
        return {"result": text}

    try:
        pipe.send_bytes(json.dumps({"pid": os.getpid()}).encode())
        rollout_input = json.loads(pipe.recv_bytes())
        os.chdir(tempfile.mkdtemp())
        random.seed(rollout_input["seed"])
        while True:
            _answer(pipe, call, *json.loads(pipe.recv_bytes()))
    finally:
        os._exit(0)


def _clean_up_after_the_caller(lifeline: int) -> None:
    """Wait for the caller to end, then kill the sandbox and remove its folder. A killed job cannot do that itself."""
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
