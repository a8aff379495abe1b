"""Python processes that start as forks of a server which has already done their imports."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from functools import lru_cache
from multiprocessing import Pipe
from pathlib import Path

from testkit.processes import ROOT, Process, wait_until

# No import reads these. Any other variable may change what is imported, so it selects the server.
_SET_AFTER_THE_FORK = ("MEGATUNE_", "PYTEST_CURRENT_TEST", "ENGINE_SERVER")


class ForkedProcess(Process):
    """As `python -c code`, with `modules` imported beforehand."""

    def __init__(self, code, log, is_ready, *, env, modules):
        super().__init__([], log, is_ready)
        self._code, self._modules = code, modules
        self._early = _read_by_imports(env)
        self._late = dict(env.items() - self._early)

    def start(self):
        self.log.touch()
        server = _server(self._modules, self._early)
        self._process = _Fork(server, server.ask("start", self._code, self.log, Path.cwd(), self._late))
        return self


class _Server:
    """A `testkit.fork_server` process. It lasts for as long as the cache or one of its forks refers to it."""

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


class EngineServer:
    """A `testkit.engine_server` process. It lasts for as long as the cache or a service refers to it."""

    def __init__(self, environment):
        self._folder = tempfile.TemporaryDirectory(prefix="megatune-engine-")
        address = f"{self._folder.name}/socket"
        # Children can connect at once, and wait there for the imports.
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            command = [sys.executable, "-m", "testkit.engine_server", str(listener.fileno())]
            process = subprocess.Popen(
                command, cwd=ROOT, env=dict(environment), stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
            )
        weakref.finalize(self, _end, process)
        path = filter(None, [str(ROOT / "testkit/relay"), dict(environment).get("PYTHONPATH")])
        self.variables = {"ENGINE_SERVER": address, "PYTHONPATH": os.pathsep.join(path)}


_engine_server = lru_cache(maxsize=2)(EngineServer)


def engine_server(environment):
    """With its `variables` added to `environment`, a service's children need not import torch and transformers.

    A test then sees only their relays among the service's descendants.
    """
    return _engine_server(_read_by_imports(environment))


def _read_by_imports(environment):
    return frozenset(item for item in environment.items() if not item[0].startswith(_SET_AFTER_THE_FORK))


def _end(process):
    with process:
        process.kill()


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
