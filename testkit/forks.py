"""Python processes that start as forks of a server which has already done their imports."""

import os
import subprocess
import sys
import threading
import weakref
from functools import lru_cache
from multiprocessing import Pipe
from pathlib import Path

from testkit.processes import Process, wait_until

# No import reads these. Any other variable may change what is imported, so it selects the server.
_SET_AFTER_THE_FORK = ("MEGATUNE_", "PYTEST_CURRENT_TEST")


class ForkedProcess(Process):
    """As `python -c code`, with `modules` imported beforehand."""

    def __init__(self, code, log, is_ready, *, env, modules):
        super().__init__([], log, is_ready)
        self._code, self._modules = code, modules
        self._late = {name: value for name, value in env.items() if name.startswith(_SET_AFTER_THE_FORK)}
        self._early = frozenset(env.items() - self._late.items())

    def start(self):
        self.log.touch()
        server = _server(self._modules, self._early)
        self._process = _Fork(server, server.ask("start", self._code, self.log, Path.cwd(), self._late))
        return self


class _Server:
    """It lasts for as long as the cache or one of its forks refers to it."""

    def __init__(self, modules, environment):
        self._connection, theirs = Pipe()
        self._asking = threading.Lock()
        with theirs:
            command = [sys.executable, "-m", "testkit.fork_server", str(theirs.fileno()), *modules]
            process = subprocess.Popen(
                command, env=dict(environment), stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        weakref.finalize(self, _end, process)

    def ask(self, *request):
        with self._asking:
            self._connection.send(request)
            return self._connection.recv()


_server = lru_cache(maxsize=3)(_Server)


def _end(process):
    process.kill()
    process.wait()


class _Fork:
    """The part of `Popen` that `Process` uses. Only the server, as its parent, can learn its exit status."""

    def __init__(self, server, pid):
        self._server, self.pid = server, pid
        self._status = None

    def poll(self):
        if self._status is None:
            self._status = self._server.ask("poll", self.pid)
        return self._status

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout):
        wait_until(lambda: self.poll() is not None, f"process {self.pid} to end", timeout, pause=0.005)
        return self._status
