"""A process in a real terminal, whose window can be closed."""

import fcntl
import os
import select
import shlex
import subprocess
import termios
import threading
from contextlib import suppress

from testkit.processes import Process


class TerminalProcess(Process):
    """What it shows goes to its log."""

    def start(self):
        window, tty = os.openpty()
        self._process = subprocess.Popen(
            self.command,
            stdin=tty,
            stdout=tty,
            stderr=tty,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
            **self._options,
        )
        os.close(tty)
        self._window, self._closing = window, threading.Event()
        self._display = threading.Thread(
            target=_show, args=[window, self.log.open("ab", 0), self._closing], daemon=True
        )
        self._display.start()
        return self

    def type(self, keys):
        os.write(self._window, keys)

    def close_window(self):
        self._closing.set()
        self._display.join()


def in_a_shell(command):
    """An interactive shell passes a hang-up on to its command, and the kernel then sends another."""
    return ["bash", "--norc", "-i", "-c", f"{shlex.join(map(str, command))}; exit"]


def _show(window, log, closing):
    with log, suppress(OSError):  # reading fails once no process has the terminal open
        while not closing.is_set():
            if select.select([window], [], [], 0.05)[0]:
                log.write(os.read(window, 65536))
    os.close(window)
