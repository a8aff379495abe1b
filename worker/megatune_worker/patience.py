"""Waiting out the storage's troubles, which are seldom a job's fault and soon over."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from megatune_core.jobs.leases import LeaseLostError
from megatune_engine.reports import Message
from megatune_worker.recorder import Recorder

Result = TypeVar("Result")

LONGEST_OUTAGE_SECONDS = 6 * 3600
_SECONDS_BETWEEN_TRIES = 2


def keep_trying(
    action: Callable[[], Result],
    what: str,
    recorder: Recorder,
    stopping: threading.Event,
    seconds: float = LONGEST_OUTAGE_SECONDS,
    unless: tuple[type[Exception], ...] = (),
) -> Result:
    """`what` completes "Cannot ... yet". The errors in `unless` are not worth another try."""
    give_up_at = None
    while True:
        recorder.check()
        try:
            return action()
        except Exception as error:  # each storage driver has its own
            if isinstance(error, (LeaseLostError, *unless)):
                raise
            if give_up_at is None:
                give_up_at = time.monotonic() + seconds
                recorder.add(Message(f"Cannot {what} yet, and will keep trying: {error}", "warn"))
            if stopping.wait(_SECONDS_BETWEEN_TRIES) or time.monotonic() > give_up_at:
                raise
