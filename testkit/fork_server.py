"""Imports modules once, and forks a process for each request. See `forks` for the other end."""

import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from megatune_core.processes.children import load


def serve(connection):
    """Returns in each fork, with what it must run. The server itself exits when its client has gone."""
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # it must still report how its forks end
    with connection, suppress(EOFError):
        while True:
            match connection.recv():
                case "start", *request:
                    if (pid := os.fork()) == 0:
                        signal.signal(signal.SIGINT, on_interrupt)
                        return request
                    connection.send(pid)
                case "poll", pid:
                    has_ended, status = os.waitpid(pid, os.WNOHANG)
                    connection.send(os.waitstatus_to_exitcode(status) if has_ended else None)
    os._exit(0)


def run(code, log, folder, variables):
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(folder)
    os.environ.update(variables)
    exec(code, {"__name__": "__main__"})


if __name__ == "__main__":
    for module in sys.argv[2:]:
        load(module)
    run(*serve(Connection(int(sys.argv[1]))))
