import pytest

from megatune_core.db.database import Database
from megatune_core.errors import ServiceError
from megatune_core.processes.redaction import redact
from megatune_core.settings import Settings, read_settings


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("MEGATUNE_LEASE_SECONDS", "soon")
    with pytest.raises(ServiceError, match="MEGATUNE_LEASE_SECONDS: Input should be a valid number"):
        read_settings()


def test_a_database_of_another_kind_is_refused_without_its_password():
    with pytest.raises(ServiceError, match="MEGATUNE_DATABASE_URL") as raised:
        Database(Settings(database_url="mysql://me:hunter2@127.0.0.1/db"))
    assert "hunter2" not in str(raised.value)


def test_without_redis_the_broker_is_a_file(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    assert Settings(data_dir=tmp_path).broker == f"sqla+sqlite:///{tmp_path}/broker.db"


def test_secrets_are_redacted(monkeypatch):
    monkeypatch.setenv("MEGATUNE_API_KEY", "operator-secret")
    text = (
        f"operator-secret redis://:pw@127.0.0.1 postgresql://me:pw@db/x mt-{'a' * 64} http://127.0.0.1:80/a@b"
    )
    assert redact(text) == "*** redis://:***@127.0.0.1 postgresql://me:***@db/x *** http://127.0.0.1:80/a@b"
