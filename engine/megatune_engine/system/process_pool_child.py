"""A helper process: takes a function, then tasks for it, on the connection that its argument names."""

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection


def main() -> None:
    # A terminal or a scheduler signals the whole process group, and the parent decides what that means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):  # the parent is gone
        function = connection.recv()
        while True:
            task = connection.recv()
            try:
                result = function(task)
            except Exception as error:
                error.add_note(f"In a helper process:\n{traceback.format_exc()}")
                result = error
            connection.send(result)


def _exit_with_parent() -> None:
    """The parent never writes to stdin, which closes however the parent ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
