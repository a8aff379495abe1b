"""Calls one function on many tasks, in helper processes, and gives the results in order.

Each helper is a fresh interpreter. `multiprocessing` would either fork a process that may have CUDA and threads
running, or run the user's main script again, and it starts no children from a daemonic process.

Invariant: no helper outlives its pool or its parent. See `process_pool_child` for the other end.
"""

import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from multiprocessing.connection import Pipe
from queue import SimpleQueue
from typing import Any, TypeVar

from megatune_engine.errors import CapacityError, TrainingError

Task = TypeVar("Task")

_TASKS_PER_HELPER = 3  # enough waiting that one slow task leaves no other helper idle
_MAX_PENDING_BYTES = 2**27
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def map_in_processes(
    pickled_function: bytes,
    tasks: Iterable[Task],
    *,
    processes: int,
    size_of: Callable[[Task], int],
    activity: str,
) -> Generator[tuple[Task, Any], None, None]:
    """Each task with its result. Closing the generator kills the helpers.

    `tasks` is read only a little ahead, and less where `size_of` says that they take many bytes. `activity`
    names the work in an error.
    """
    idle: SimpleQueue[_Helper] = SimpleQueue()
    pending: deque[tuple[Task, Future[Any]]] = deque()

    def call(task: Task) -> Any:
        helper = idle.get()
        try:
            return helper.call(task)
        finally:
            idle.put(helper)

    def is_full() -> bool:
        pending_bytes = sum(size_of(task) for task, _ in pending)
        return len(pending) >= _TASKS_PER_HELPER * processes or pending_bytes >= _MAX_PENDING_BYTES

    def oldest() -> tuple[Task, Any]:
        task, future = pending.popleft()
        return task, future.result()

    with ExitStack() as stack:
        helpers = [
            stack.enter_context(closing(_Helper(pickled_function, activity))) for _ in range(processes)
        ]
        threads = ThreadPoolExecutor(processes, thread_name_prefix=activity)
        stack.callback(threads.shutdown, cancel_futures=True)
        for helper in helpers:
            stack.callback(helper.kill)  # this comes first on leaving, and wakes the thread that waits for it
            idle.put(helper)
        for task in tasks:
            pending.append((task, threads.submit(call, task)))
            while is_full():
                yield oldest()
        while pending:
            yield oldest()


class _Helper:
    """It stays in this process group, so whatever kills or suspends the group reaches it too."""

    def __init__(self, pickled_function: bytes, activity: str) -> None:
        self._unsent_function, self._activity = pickled_function, activity
        # A script or a notebook may have added to the path, as transformers does for a model's own code.
        environment = {**os.environ, **_ONE_THREAD, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._connection, theirs = Pipe()
        command = [sys.executable, "-P", "-m", f"{__name__}_child", str(theirs.fileno())]
        try:
            self._process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.PIPE, env=environment
            )
        except OSError as error:
            raise CapacityError(f"A helper process for {activity} cannot start: {error.strerror}.") from error
        finally:
            theirs.close()

    def call(self, task: object) -> Any:
        try:
            if self._unsent_function:
                self._connection.send_bytes(self._unsent_function)
                self._unsent_function = b""
            self._connection.send(task)
            result = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(result, Exception):
            raise result
        return result

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with self._connection, self._process:  # leaving closes the pipes, and waits for the process
            self.kill()

    def _death(self) -> TrainingError:
        status = self._process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        advice = (
            "The machine may have run out of memory: free some, and try again."
            if status == -signal.SIGKILL
            else "The log has any error that it printed."
        )
        return TrainingError(f"A helper process for {self._activity} {how}. {advice}")
