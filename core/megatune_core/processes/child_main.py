"""The entry point of a child process. See `children` for the other end."""

import faulthandler
import os
import select
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import CalledProcessError

from megatune_core.processes.children import ChildDiedError, ChildError, Returned, describe_exit, load
from megatune_engine.errors import EngineError
from megatune_engine.system.disk_space import is_disk_full


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    if os.fork() == 0:
        connection.close()
        _guard()
    faulthandler.enable()
    with suppress(OSError):  # when memory runs out, the kernel should take this process and not the service
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        function, arguments = connection.recv()
        connection.send(Returned(load(function)(connection, *arguments)))
    except Exception as error:
        connection.send(explain(error))


def explain(error: Exception) -> ChildError:
    if isinstance(error, EngineError):
        return ChildError(str(error), error.code, error.param, by_input=True)
    if isinstance(error, CalledProcessError) and error.returncode < 0:
        code = "killed" if error.returncode == -signal.SIGKILL else "crashed"
        return ChildDiedError(f"lost {error.cmd}, which {describe_exit(error.returncode)}.", code)
    traceback.print_exception(error)
    if isinstance(error, OSError) and is_disk_full(error):
        return ChildError(f"The disk has no room left: {error.strerror}. Free some space.", "disk_full")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return ChildError(f"Out of memory. {error}".strip(), "out_of_memory")
    return ChildError(f"{type(error).__name__}: {error}", "internal_error")


def _guard() -> None:
    """Kill the whole process group once the parent is gone or its last deadline passes.

    A thread would need the GIL of a child that may be hung. `PR_SET_PDEATHSIG` would miss
    grandchildren, and a parent that is only frozen.
    """
    timeout = None
    unread = b""
    try:
        while select.select([sys.stdin], [], [], timeout)[0] and (received := os.read(0, 65536)):
            *deadlines, unread = (unread + received).split(b"\n")
            if deadlines:
                timeout = max(0, float(deadlines[-1]) - time.monotonic())
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
