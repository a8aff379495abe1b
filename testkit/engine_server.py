"""Imports the engine's libraries once, and forks each child that `relay/sitecustomize.py` hands over.

It imports none of the engine's own modules, so a child that forgets one still fails.
"""

import marshal
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress

from megatune_core.processes import child_main
from megatune_core.processes.children import load

_LIBRARIES = (
    "numba",
    "peft",
    "transformers.integrations.finegrained_fp8",
    "transformers.models.llama.modeling_llama",
    "transformers:AutoTokenizer",
)


def serve(listener):
    """Returns in each fork. The server itself exits when its input is closed."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the watchers
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as relay:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                connection = take_over(relay)
                if pid := os.fork():
                    os.close(connection)
                    watch(pid, relay)
                return connection
    os._exit(0)


def take_over(relay):
    """Take the relay's streams, folder and environment. Returns its connection to its parent."""
    os.setsid()
    message, descriptors, *_ = socket.recv_fds(relay, 2**20, 4)
    if not message:  # it was killed as it started
        os._exit(0)
    *streams, connection = descriptors
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    folder, environment = marshal.loads(message)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    return connection


def watch(pid, relay):
    """Tell the relay how the fork ended. Once the relay has gone, kill all that is left."""

    def report():
        with suppress(OSError):
            relay.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    try:
        threading.Thread(target=report).start()
        relay.recv(1)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    for library in _LIBRARIES:
        load(library)
    sys.argv[1] = str(serve(socket.socket(fileno=int(sys.argv[1]))))
    load("torch:seed")()  # or every fork would draw the same numbers
    child_main.main()
