"""Waiting for disk space or for the storage, with the cause in the job's events."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from megatune_core.errors import DiskFullError
from megatune_core.jobs.scheduling.leases import LeaseLostError
from megatune_engine.reports import Message
from megatune_engine.system.disk_space import is_disk_full
from megatune_worker.recorder import Recorder

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_PAUSE_SECONDS = 1
_TRIES_A_REMINDER = 1800


def keep_trying(
    action: Callable[[], Result],
    purpose: str,
    recorder: Recorder,
    on_failure: Callable[[str], None],
    unless: tuple[type[Exception], ...] = (),
) -> Result:
    """Repeat `action` until it works. `purpose` completes "Waiting to ...".

    `on_failure` gets the phase that names the wait, and may raise to give up.
    """
    permanent: tuple[type[Exception], ...] = (LeaseLostError, *unless)
    tries = itertools.count()
    while True:
        recorder.check()
        try:
            return action()
        except permanent:
            raise
        except Exception as error:  # each storage driver has its own
            is_full = isinstance(error, DiskFullError) or is_disk_full(error)
            on_failure("waiting_for_space" if is_full else "waiting_for_storage")
            if next(tries) % _TRIES_A_REMINDER == 0:
                text = f"Waiting to {purpose}. {error}"
                recorder.add(Message(text, "warn"))
                log.warning(text)
        time.sleep(_PAUSE_SECONDS)
