import signal
from concurrent.futures import ThreadPoolExecutor

from megatune_core.db.database import Database
from megatune_core.db.schema import migrate
from megatune_core.db.tables import Job
from megatune_core.settings import Settings
from testkit.servers import run_postgresql
from tests.core.queued_jobs import load, queue_jobs


def test_racing_read_then_write_transactions_lose_nothing(db):
    (job_id,) = queue_jobs(db)

    def count(_):
        with db.write(lock="p") as session:
            session.get(Job, job_id).step += 1

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count, range(90)))
    assert load(db, job_id).step == 90


def test_the_first_read_and_write_after_a_restart_of_postgresql_succeed():
    with run_postgresql() as server:
        db = Database(Settings(database_url=server.new_database()))
        migrate(db)
        (job_id,) = queue_jobs(db)
        load(db, job_id)  # both pools now hold a connection
        server.stop(signal.SIGINT)
        server.start().wait_until_ready()
        with db.write() as session:
            session.get(Job, job_id).step = 1
        assert load(db, job_id).step == 1
        db.close()
