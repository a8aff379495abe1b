"""Fixtures that the tests of core, API, worker and migrations share."""

import pytest

from megatune_core.db.database import Database
from megatune_core.db.schema import migrate
from megatune_core.settings import Settings
from testkit.servers import run_postgresql, run_redis
from testkit.service import run_service

DATABASES = ["sqlite", "postgresql"]
HF_TOKEN = "a-token-for-gated-models"


@pytest.fixture(scope="package")
def postgresql():
    with run_postgresql() as server:
        yield server


@pytest.fixture(params=DATABASES)
def empty_db(request, tmp_path):
    url = request.getfixturevalue("postgresql").new_database() if request.param == "postgresql" else None
    db = Database(Settings(data_dir=tmp_path, database_url=url))
    yield db
    db.close()


@pytest.fixture
def db(empty_db):
    migrate(empty_db)
    return empty_db


@pytest.fixture(scope="package")
def service_on_sqlite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sqlite")
    with run_service(folder, toy=True, environment={"HF_TOKEN": HF_TOKEN}) as service:
        yield service


@pytest.fixture(scope="package")
def service_on_postgresql(tmp_path_factory, postgresql):
    folder = tmp_path_factory.mktemp("postgresql")
    with (
        run_redis(folder) as redis,
        run_service(
            folder, toy=True, database_url=postgresql.new_database(), broker_url=redis.url
        ) as service,
    ):
        yield service


def _project_on(service):
    client = service.new_project()
    client.service = service
    yield client
    for job in client.get("/v1/fine_tuning/jobs", limit=1000)["data"]:
        client.http.post(f"/v1/fine_tuning/jobs/{job['id']}/cancel")  # the next test needs the worker


@pytest.fixture
def client(service_on_sqlite):
    """A fresh project on a shared service with one toy worker."""
    yield from _project_on(service_on_sqlite)


@pytest.fixture(params=DATABASES)
def client_on_each(request):
    yield from _project_on(request.getfixturevalue(f"service_on_{request.param}"))
