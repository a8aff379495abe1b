import gc
import sqlite3
from contextlib import closing

import psutil

from megatune_core.settings import Settings
from megatune_core.task_queue import TaskQueue
from testkit.processes import wait_until


def test_looking_at_the_sqlite_broker_again_and_again_opens_no_more_connections(tmp_path):
    file = tmp_path / "broker.db"
    queue = TaskQueue(Settings(broker_url=f"sqla+sqlite:///{file}"))

    def has_message(job_id):
        with closing(sqlite3.connect(file)) as broker:
            return any(job_id in line for line in broker.iterdump())

    gc.disable()  # which would close abandoned connections, but only now and then
    try:
        queue.send("ftjob-first")
        for _ in range(10):
            queue.resend_if_empty(["ftjob-lost"])
        queue.send("ftjob-last")
        wait_until(lambda: has_message("ftjob-last"), "the last message", seconds=60)
        connections = [each for each in psutil.Process().open_files() if each.path == str(file)]
    finally:
        gc.enable()
    assert len(connections) <= 2
    assert not has_message("ftjob-lost")
