"""The shared parts of one installation, as a process holds them."""

from contextlib import AbstractContextManager
from pathlib import Path

from megatune_core.db.database import Database
from megatune_core.processes.forks import Forks
from megatune_core.settings import Settings
from megatune_core.storage.backend import Storage
from megatune_core.storage.scratch import scratch_folder
from megatune_core.task_queue import TaskQueue


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.db = Database(settings)
        self.storage = Storage(settings.storage)
        self.queue = TaskQueue(settings)
        self.forks = Forks()

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch_folder(self.settings.scratch_dir)
