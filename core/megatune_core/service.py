"""The shared parts of one installation, as a process holds them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatune_core.db.database import Database
from megatune_core.settings import Settings
from megatune_core.storage.backend import Storage
from megatune_core.storage.scratch import scratch_folder
from megatune_core.wakeups import Doorbell


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.db = Database(settings)
        self.storage = Storage(settings.storage)
        self.doorbell = Doorbell(settings, self.db)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with scratch_folder(self.settings.scratch_dir) as folder:
            yield folder
