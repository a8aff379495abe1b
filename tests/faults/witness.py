"""Wraps a trainer, inside its process, so that a campaign can aim at it and see what it does.

It notes each step that is trained, and a job that runs twice at once.
"""

import fcntl
import os
import time
from pathlib import Path

from megatune_core.processes.children import load
from megatune_engine.errors import DownloadError
from megatune_engine.reports import Metrics, Progress

_SECONDS_A_STEP = 0.25
_SECONDS_IN_TRAP = 30


def train(spec, *, report, **options):
    notes = Path(os.environ["WITNESS_FOLDER"]) / spec.training_file.name
    lock = os.open(notes.with_suffix(".lock"), os.O_CREAT | os.O_WRONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held until this process is gone
    except BlockingIOError:
        notes.with_suffix(".twice").touch()

    if notes.with_suffix(".outage").exists():
        notes.with_suffix(".outage").unlink()
        raise DownloadError("Hugging Face answered 429.")

    def watch(news):
        report(news)
        if isinstance(news, Metrics) and news.step > 0:
            notes.with_suffix(f".{os.getpid()}.training").touch()
            with notes.with_suffix(".steps").open("a") as steps:
                print(os.getpid(), news.step, file=steps)
            time.sleep(_SECONDS_A_STEP)
        if isinstance(news, Progress) and news.phase == "saving" and notes.with_suffix(".trap").exists():
            notes.with_suffix(".trap").unlink()
            time.sleep(_SECONDS_IN_TRAP)

    return load(os.environ["WITNESS_TRAINER"])(spec, report=watch, **options)
