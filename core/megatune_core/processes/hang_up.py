"""What happens when the terminal is closed."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def on_hang_up(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` on the first SIGHUP, unless the process runs under `nohup`.

    Later ones are ignored: the shell sends one, the kernel another, and a parent's death can bring several.
    """
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def handle(*_: object) -> None:
        signal.signal(signal.SIGHUP, lambda number, frame: None)
        for descriptor in terminals:
            if not os.isatty(descriptor):  # it is gone, and each write to it would raise
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), descriptor)
        action()

    if (earlier := signal.getsignal(signal.SIGHUP)) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGHUP) is handle:
            signal.signal(signal.SIGHUP, earlier)
