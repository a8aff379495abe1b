"""Work that is tried again and again, and must outlast its own failures."""

import logging
import threading
from collections.abc import Callable

from megatune_core.db.database import OUTAGES, describe_outage

log = logging.getLogger(__name__)


def repeat(name: str, chore: Callable[[], None], seconds: float, stop: threading.Event) -> threading.Thread:
    def loop() -> None:
        while not stop.is_set():
            persist(name, chore)
            stop.wait(seconds)

    thread = threading.Thread(target=loop, name=name, daemon=True)
    thread.start()
    return thread


def persist(name: str, chore: Callable[[], object]) -> None:
    """Its failure is logged, and ends nothing."""
    try:
        chore()
    except OUTAGES as error:
        log.warning("The database is out of reach (%s): %s", name, describe_outage(error))
    except Exception:
        log.exception("A background task failed (%s).", name)
