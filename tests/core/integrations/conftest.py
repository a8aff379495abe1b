from contextlib import ExitStack

import pytest

from megatune_core.db.schema import migrate
from megatune_core.service import Service
from megatune_core.settings import Settings
from testkit.receivers import run_receiver
from testkit.trackers import local_trackers


@pytest.fixture
def receiver():
    with run_receiver() as receiver:
        yield receiver


@pytest.fixture
def new_service(tmp_path):
    """A service's parts in this process, with no API and no worker."""
    with ExitStack() as stack:

        def new(**settings):
            service = Service(Settings(**{"data_dir": tmp_path, "webhook_hosts": "127.0.0.1"} | settings))
            stack.callback(service.db.close)
            migrate(service.db)
            return service

        yield new


@pytest.fixture
def service(new_service):
    return new_service()


@pytest.fixture(params=["sqlite", "postgresql"])
def service_on_each(request, new_service):
    if request.param == "sqlite":
        return new_service()
    return new_service(database_url=request.getfixturevalue("postgresql").new_database())


@pytest.fixture
def trackers(tmp_path, monkeypatch):
    """The folder that both trackers write to."""
    for name, value in local_trackers(tmp_path).items():
        monkeypatch.setenv(name, value)
    return tmp_path
