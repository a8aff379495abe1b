"""Waiting for disk space, so that a full disk never costs a job the weights that it has trained."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from megatune_engine.checkpoints.saving import WriteError
from megatune_engine.reports import Message, Progress, Reporter
from megatune_engine.system.disk_space import is_disk_full

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_PAUSE_SECONDS = 1
_TRIES_A_REMINDER = 1800


def when_there_is_room(action: Callable[[], Result], purpose: str, report: Reporter) -> Result:
    """Repeat `action` until the disk takes what it writes. `purpose` completes "Waiting to ..."."""
    for tries in itertools.count():
        try:
            result = action()
            break
        except (WriteError, OSError) as error:
            if isinstance(error, OSError) and not is_disk_full(error):
                raise
            # The first try may have run out half way. The second says how much is missing.
            if tries % _TRIES_A_REMINDER == 1:
                text = f"Waiting to {purpose}, with the weights kept in memory. {error}"
                report(Message(text, "warn"))
                log.warning(text)  # or a script that reads no reports would seem to hang
        report(Progress("waiting_for_space", 0))
        time.sleep(_PAUSE_SECONDS)
    if tries:
        report(Progress("training", 0, unit="steps"))
    return result
