"""`release_0_1` holds the database and storage that the first release wrote. Never regenerate it: add another."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.migration import MigrationContext
from alembic.operations import Operations

from megatune_core.db.schema import alembic_config, migrate
from megatune_core.db.tables import Event, Job
from megatune_core.errors import ServiceError
from megatune_core.jobs.recipes import recipe_of
from megatune_core.jobs.scheduling import leases
from testkit.client import CHECKPOINTS, JOBS, Client
from testkit.processes import wait_until
from testkit.service import run_service

RELEASE = Path(__file__).with_name("release_0_1")
RELEASE_KEY = "the-key-of-release-0.1"


def restore(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((RELEASE / "database.sql").read_text())


def row_counts(db):
    with db.engine.connect() as connection:
        names = set(sa.inspect(connection).get_table_names()) - {"alembic_version"}
        return {name: connection.exec_driver_sql(f"SELECT count(*) FROM {name}").scalar() for name in names}


def all_rows(db):
    with db.engine.connect() as connection:
        return {
            name: [dict(row) for row in connection.exec_driver_sql(f"SELECT * FROM {name}").mappings()]
            for name in row_counts(db)
        }


@pytest.fixture
def db_of_first_release(empty_db, tmp_path):
    """The same rows, in either database."""
    with alembic_config(empty_db) as config:
        command.upgrade(config, "0001")
    restore(tmp_path / "release.db")
    source, tables = sa.create_engine(f"sqlite:///{tmp_path / 'release.db'}"), sa.MetaData()
    tables.reflect(source, only=lambda name, _: name != "alembic_version")
    with source.connect() as reader, empty_db.write() as session:
        for table in tables.sorted_tables:
            for row in reader.execute(table.select()).mappings():
                session.execute(table.insert().values({k: v for k, v in row.items() if v is not None}))
        if not empty_db.is_sqlite:  # as it would stand, had PostgreSQL given out these ids itself
            session.execute(sa.text("SELECT setval('events_id_seq', max(id)) FROM events"))
    source.dispose()
    return empty_db


def test_the_migrations_make_exactly_the_tables(db):
    with alembic_config(db) as config:
        command.check(config)


def test_an_upgrade_keeps_every_row_and_a_downgrade_leaves_nothing(db_of_first_release):
    db = db_of_first_release
    before = row_counts(db)
    assert before["metrics"] > 0
    migrate(db)
    assert before.items() <= row_counts(db).items()
    with alembic_config(db) as config:
        command.downgrade(config, "base")
    assert row_counts(db) == {}


def test_the_encoding_comes_and_goes_with_every_row_in_place(db_of_first_release):
    db = db_of_first_release
    with db.write() as session:  # the stored release has no upload in parts
        columns = "id, project, created_at, filename, bytes, status, parts, expires_at"
        session.execute(
            sa.text(f"INSERT INTO uploads ({columns}) VALUES ('u', 'p', 1, 'a', 1, 'pending', '{{}}', 2)")
        )
    before = all_rows(db)
    with alembic_config(db) as config:
        command.upgrade(config, "0002")
    widened = {name: [row | {"encoding": None} for row in before[name]] for name in ("files", "uploads")}
    assert all(widened.values())
    assert all_rows(db) == before | widened
    with alembic_config(db) as config:
        command.downgrade(config, "0001")
    assert all_rows(db) == before


def test_only_files_that_a_passing_fault_had_refused_are_checked_again(db_of_first_release):
    db = db_of_first_release
    details = {"timed-out": "The file could not be checked. It took too long.", "bad": "a.jsonl, line 3: no."}
    insert = sa.text(
        "INSERT INTO files (id, project, created_at, filename, purpose, bytes, status, status_details) "
        "VALUES (:id, 'p', 1, 'a.jsonl', 'fine-tune', 1, 'error', :details)"
    )
    with db.write() as session:
        session.execute(insert, [{"id": name, "details": text} for name, text in details.items()])
    migrate(db)
    rows = all_rows(db)
    statuses = {file["id"]: (file["status"], file["status_details"]) for file in rows["files"]}
    assert (statuses["timed-out"], statuses["bad"]) == (("uploaded", None), ("error", details["bad"]))
    assert all(job["is_checked"] for job in rows["jobs"])


def test_the_running_time_of_stored_jobs_comes_from_their_events(db_of_first_release):
    db = db_of_first_release
    with alembic_config(db) as config:
        command.upgrade(config, "0006")
    finished, resumed = sorted(job["id"] for job in all_rows(db)["jobs"])
    history = [
        (0, "queued", "Resumed, and waiting for a worker."),
        (100, "running", "Started on w (attempt 2)."),
        (130, None, "Saved step 3."),
        (30_000, "queued", "The lease of w ran out: that worker died, froze or lost the database."),
        (40_000, "running", "Started on w (attempt 3)."),
    ]
    with db.write() as session:
        for time, status, message in history:
            data = {"status": status} if status else {}
            session.add(Event(job_id=resumed, created_at=time, level="info", message=message, data=data))
            session.flush()
        still_running = sa.update(Job).filter_by(id=resumed).values(status="running", lease_expires_at=40_500)
        session.execute(still_running)

    def times():
        return {
            job["id"]: (round(job["running_seconds"], 2), job["running_since"])
            for job in all_rows(db)["jobs"]
        }

    migrate(db)
    assert times() == {finished: (0.99, None), resumed: (31.55, 40_000)}
    leases.reap(db)
    assert times()[resumed] == (531.55, None)


def test_altering_jobs_in_batch_keeps_their_children(db_of_first_release):
    before = row_counts(db_of_first_release)
    with alembic_config(db_of_first_release) as config:
        operations = Operations(MigrationContext.configure(config.attributes["connection"]))
        with operations.batch_alter_table("jobs") as jobs:
            jobs.alter_column("name", nullable=True)
    assert row_counts(db_of_first_release) == before


def test_a_database_from_the_future_is_refused(db):
    with db.write() as session:
        session.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(ServiceError, match="newer release"):
        migrate(db)


def test_the_first_release_s_data_is_served_and_its_paused_job_resumes(db_of_first_release, tmp_path):
    storage = shutil.copytree(RELEASE / "storage", tmp_path / "data/storage")
    url = db_of_first_release.engine.url.render_as_string(hide_password=False)
    with run_service(tmp_path, toy=True, database_url=url) as service:
        client = Client(service.url, RELEASE_KEY)
        paused, finished = client.get(JOBS)["data"]
        checkpoint_id = client.get(f"/v1/models/{finished['fine_tuned_model']}")["checkpoint_id"]
        assert client.get(f"{CHECKPOINTS}/{checkpoint_id}/files/config.json") == {}
        stored = sum(
            path.stat().st_size for path in storage.glob(f"jobs/{paused['id']}/**/*") if path.is_file()
        )
        wait_until(lambda: client.job(paused["id"])["bytes"] == stored, "its state to be measured")
        assert (paused["priority"], client.log_of(paused["id"])) == (0, "")
        assert client.get(JOBS, search=finished["id"])["data"] == [finished]
        export = client.post(f"{CHECKPOINTS}/{checkpoint_id}/exports", {"format": "merged"})
        assert export["checkpoint_id"] == checkpoint_id
        client.post(f"{JOBS}/{paused['id']}/resume")
        client.wait_for(paused["id"], "succeeded")
        assert "Resuming from step 2." in client.messages(paused["id"])
        assert client.outcome(paused["id"]) == client.outcome(finished["id"])
        assert (finished["running_seconds"], paused["running_seconds"]) == (1, 2)
        again = client.post(JOBS, client.get(f"{JOBS}/{finished['id']}/request"))
        old, new = (recipe_of(service.db.find(Job, "default", job["id"])) for job in (finished, again))
        assert (new, new.seed, new.hyperparameters.max_steps) == (old, 1, 3)
