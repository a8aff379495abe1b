import pytest

from megatune_core import keys
from megatune_core.errors import ConflictError, InvalidRequestError, NotFoundError
from megatune_core.settings import Settings


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path, api_key=None)


def test_a_key_opens_its_project_until_it_is_revoked(db, settings):
    secret = keys.create_key(db, "ci", "search")
    assert keys.caller_with_secret(db, settings, secret).project == "search"
    keys.revoke_key(db, "ci")
    assert keys.caller_with_secret(db, settings, secret) is None
    assert keys.list_keys(db)[0].revoked_at is not None


def test_a_secret_is_not_stored(db):
    secret = keys.create_key(db, "ci")
    with db.engine.connect() as connection:
        assert secret[3:-4] not in str(connection.exec_driver_sql("SELECT * FROM api_keys").all())


def test_names_are_plain_and_distinct(db):
    keys.create_key(db, "ci")
    with pytest.raises(ConflictError):
        keys.create_key(db, "ci")
    with pytest.raises(InvalidRequestError, match="project"):
        keys.create_key(db, "other", "a/b")
    with pytest.raises(NotFoundError):
        keys.revoke_key(db, "other")


def test_the_local_key_is_made_once_and_stays_revoked(db, settings):
    secret = keys.ensure_local_key(db, settings)
    assert settings.client_key() == secret
    assert settings.key_file.stat().st_mode & 0o777 == 0o600
    keys.revoke_key(db, "local")
    assert keys.ensure_local_key(db, settings) is None
    assert keys.caller_with_secret(db, settings, secret) is None
