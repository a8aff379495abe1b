"""Imports modules once, and forks for each call. See `forks` for the other end.

Each call has two processes. One runs the function. The other, its guard, runs no user's input, so it is always able
to enforce the limits.
"""

import os
import pickle
import signal
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import psutil

from megatune_core.processes.child_main import explain
from megatune_core.processes.children import ChildError, Returned, describe_exit, load
from megatune_core.processes.work import Work
from megatune_engine.system.wording import duration, gigabytes

_POLL_SECONDS = 0.05


def serve(parent: Connection, modules: tuple[str, ...]) -> NoReturn:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # no import may start CUDA, which a fork cannot share
    for module in modules:
        load(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the guards
    while True:
        with Connection(recv_handle(parent)) as caller:
            if os.fork() == 0:
                os.setpgid(0, 0)
                try:
                    parent.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _guard(caller)
                finally:
                    os.killpg(0, signal.SIGKILL)


def _guard(caller: Connection) -> None:
    caller.send("started")
    work, niceness, call = caller.recv()
    result, theirs = Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        caller.close()
        os.nice(niceness)
        _run(work, call, theirs)
    theirs.close()
    try:
        caller.send_bytes(_outcome(work, pid, caller, result))
    finally:
        # It is reaped here, as a container may have no init to do that.
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _outcome(work: Work, pid: int, caller: Connection, result: Connection) -> bytes:
    """A pickled `Returned` or `ChildError`."""
    deadline, most_bytes = time.monotonic() + work.seconds, _private_bytes(os.getpid()) + work.bytes
    while not (ready := wait([caller, result], _POLL_SECONDS)):
        if time.monotonic() > deadline:
            return pickle.dumps(
                ChildError(f"{work.what} did not finish in {duration(work.seconds)}.", "timeout")
            )
        if _private_bytes(pid) > most_bytes:
            message = f"{work.what} needs more than {gigabytes(work.bytes)} of memory, which is the limit."
            return pickle.dumps(ChildError(message, "too_large", by_input=True))
    if caller in ready:
        raise EOFError("The caller has stopped waiting.")
    try:
        return result.recv_bytes()
    except EOFError:
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return pickle.dumps(
            ChildError(f"{work.what} failed: its process {describe_exit(status)}.", "crashed")
        )


def _run(work: Work, call: bytes, result: Connection) -> NoReturn:
    try:
        arguments, keywords = pickle.loads(call)
        result.send(Returned(load(work.function)(*arguments, **keywords)))
    except Exception as error:
        result.send(explain(error))
    finally:
        os._exit(0)


def _private_bytes(pid: int) -> int:
    """Without mapped files, which the kernel can drop."""
    with suppress(psutil.NoSuchProcess):
        memory = psutil.Process(pid).memory_info()
        return memory.rss - getattr(memory, "shared", 0)
    return 0
