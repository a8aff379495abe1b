"""Background work, which must go on after one of its rounds has failed."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megatune_core.db.database import OUTAGES, describe_outage

log = logging.getLogger(__name__)


def repeat(name: str, action: Callable[[], None], seconds: float, stop: threading.Event) -> threading.Thread:
    def loop() -> None:
        while not stop.is_set():
            with log_errors(name):
                action()
            stop.wait(seconds)

    thread = threading.Thread(target=loop, name=name, daemon=True)
    thread.start()
    return thread


@contextmanager
def log_errors(name: str) -> Iterator[None]:
    """Log an exception instead of raising it."""
    try:
        yield
    except OUTAGES as error:
        log.warning("The database is out of reach (%s): %s", name, describe_outage(error))
    except Exception:
        log.exception("A background task failed (%s).", name)
