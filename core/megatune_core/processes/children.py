"""Runs engine code in a fresh interpreter, which keeps torch out of the service and frees all its memory.

Invariant: neither a child nor anything that it starts outlives its `Child` object, its parent process or its
deadline. See `child_main` for the other end.
"""

import contextvars
import gc
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from megatune_core.processes.redaction import environment_for_engine

log = logging.getLogger(__name__)


class ChildError(Exception):
    """The child's function raised. `by_input` says that the request is to blame."""

    def __init__(
        self, message: str, code: str = "", param: str | None = None, by_input: bool = False
    ) -> None:
        super().__init__(message)  # unpickling passes only the message, and then restores the attributes
        self.code, self.param, self.by_input = code, param, by_input


class ChildDiedError(ChildError):
    """The child exited or was killed before it had sent a result."""


@dataclass(frozen=True)
class Returned:
    value: Any


class Child:
    """Calls `function(connection, *arguments)`, named as `module:function`.

    Linux divides the CPU between sessions before it looks at niceness. So a child whose niceness should make it
    give way to its parent needs `own_session=False`.
    """

    def __init__(
        self,
        function: str,
        *arguments: Any,
        own_session: bool = True,
        on_output: Callable[[str], None] = lambda line: None,
    ) -> None:
        self._on_output = on_output
        self._connection, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "megatune_core.processes.child_main", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=environment_for_engine(),
            start_new_session=own_session,
            process_group=None if own_session else 0,
        )
        theirs.close()
        self._last_lines: deque[str] = deque(maxlen=3)
        self._relay = threading.Thread(
            target=contextvars.copy_context().run, args=[self._log_output], daemon=True
        )
        self._relay.start()
        self.send((function, arguments))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def lower_priority(self, niceness: int) -> None:
        with suppress(OSError):  # it may be lower already, or the kernel may not schedule by session
            os.setpriority(os.PRIO_PGRP, self._process.pid, niceness)
            Path(f"/proc/{self._process.pid}/autogroup").write_text(str(niceness))

    def send_connection(self, connection: Connection) -> None:
        """If the child dies without taking it, the other end of `connection` finds it closed."""
        with suppress(OSError):
            send_handle(self._connection, connection.fileno(), self._process.pid)

    def send(self, message: Any) -> None:
        with suppress(OSError):  # `receive` will say how it died
            self._connection.send(message)

    def receive(self, timeout: float) -> Any:
        """The next message, or None after `timeout`. The function's result comes as `Returned`."""
        has_exited = self._process.poll() is not None
        try:
            message = self._connection.recv() if self._connection.poll(timeout) else None
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(message, ChildError):
            raise message
        if message is None and has_exited:
            raise self._death()
        return message

    def allow_until(self, deadline: float) -> None:
        """The child kills itself at this `time.monotonic()`, even if this process is frozen by then."""
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):
            print(deadline, file=self._process.stdin, flush=True)

    def close(self) -> None:
        assert self._process.stdin is not None
        if self._process.stdin.closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()
        self._connection.close()
        self._relay.join(timeout=2)

    def _death(self) -> ChildDiedError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self.close()
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return ChildDiedError("was killed by SIGKILL.", "killed")
        last_output = f" Its last output: {' | '.join(self._last_lines)}" if self._last_lines else ""
        return ChildDiedError(f"{describe_exit(status)}.{last_output}", "crashed")

    def _log_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in filter(None, map(str.rstrip, output)):
                self._last_lines.append(line[:300])
                log.info(line)
                self._on_output(line)


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def load(function: str) -> Any:
    """Import a process's main function. Garbage collection is off meanwhile, as it slows a start by a fifth."""
    gc.disable()
    try:
        return pkgutil.resolve_name(function)
    finally:
        gc.freeze()
        gc.enable()
