"""A container's health check: exits with 0 if a worker on this host has lately reached the database."""

import socket
import sys

from sqlalchemy import select

from megatune_core.db.database import Database
from megatune_core.db.tables import Worker
from megatune_core.jobs.scheduling import workers
from megatune_core.settings import read_settings

if __name__ == "__main__":
    with Database(read_settings()).read() as session:
        here = session.scalar(select(Worker.id).filter_by(hostname=socket.gethostname()).where(workers.ALIVE))
    sys.exit(0 if here else "No live worker is registered on this host.")
