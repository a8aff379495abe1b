"""API keys. Each has 256 random bits, so a plain SHA-256 is all that needs storing."""

import hashlib
import hmac
import os
import re
import secrets
import time
from dataclasses import dataclass

from sqlalchemy import Select, bindparam, select

from megatune_core.db.database import Database
from megatune_core.db.tables import ApiKey, new_id
from megatune_core.errors import ConflictError, InvalidRequestError, NotFoundError
from megatune_core.settings import Settings

DEFAULT_PROJECT = "default"

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_LIVE = ApiKey.revoked_at.is_(None)
_ENVIRONMENT_KEY_ID = "key-environment"

# Built once, as every request runs one of them.
_CALLERS = select(ApiKey.id, ApiKey.project, ApiKey.digest).where(_LIVE)
_BY_DIGEST = _CALLERS.where(ApiKey.digest == bindparam("value"))
_BY_ID = _CALLERS.where(ApiKey.id == bindparam("value"))


@dataclass(frozen=True)
class KeyInfo:
    name: str
    project: str
    hint: str
    created_at: int
    revoked_at: int | None


@dataclass(frozen=True)
class Caller:
    key_id: str
    project: str
    digest: str


def create_key(db: Database, name: str, project: str = DEFAULT_PROJECT) -> str:
    """Returns the secret, which cannot be recovered later."""
    for param, value in (("name", name), ("project", project)):
        if not _NAME.fullmatch(value):
            raise InvalidRequestError(
                f"A key's {param} is up to 64 letters, digits, dots, dashes and underscores, not {value!r}.",
                param=param,
            )
    secret = _new_secret()
    with db.write(lock="keys") as session:
        if session.scalar(select(ApiKey).where(ApiKey.name == name, _LIVE)):
            raise ConflictError(f"There is already a key named {name!r}.", param="name")
        session.add(_row(secret, name, project))
    return secret


def list_keys(db: Database) -> list[KeyInfo]:
    with db.read() as session:
        return [
            KeyInfo(k.name, k.project, k.hint, int(k.created_at), int(k.revoked_at) if k.revoked_at else None)
            for k in session.scalars(select(ApiKey).order_by(ApiKey.id))
        ]


def revoke_key(db: Database, name: str) -> None:
    with db.write(lock="keys") as session:
        keys = session.scalars(select(ApiKey).where(ApiKey.name == name, _LIVE)).all()
        if not keys:
            raise NotFoundError(f"There is no key named {name!r}.", param="name")
        for key in keys:
            key.revoked_at = time.time()


def ensure_local_key(db: Database, settings: Settings) -> str | None:
    """Without `MEGATUNE_API_KEY`, keep a key where the local CLI finds it. Returns it if it is new."""
    if settings.api_key:
        return None
    with db.write(lock="keys") as session:
        existing = settings.client_key()
        secret = existing or _new_secret()
        if not existing:
            with os.fdopen(os.open(settings.key_file, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(secret + "\n")
        if not session.scalar(select(ApiKey).where(ApiKey.digest == _digest(secret))):
            session.add(_row(secret, "local", DEFAULT_PROJECT))
    return None if existing else secret


def caller_with_secret(db: Database, settings: Settings, secret: str) -> Caller | None:
    digest = _digest(secret)
    operator = _environment_caller(settings)
    if operator and hmac.compare_digest(operator.digest, digest):
        return operator
    return _stored_caller(db, _BY_DIGEST, digest)


def caller_with_key_id(db: Database, settings: Settings, key_id: str) -> Caller | None:
    return (
        _environment_caller(settings) if key_id == _ENVIRONMENT_KEY_ID else _stored_caller(db, _BY_ID, key_id)
    )


def _stored_caller(db: Database, query: Select[str, str, str], value: str) -> Caller | None:
    with db.reader.connect() as connection:
        row = connection.execute(query, {"value": value}).first()
    return Caller(*row) if row else None


def _environment_caller(settings: Settings) -> Caller | None:
    if not settings.api_key:
        return None
    return Caller(_ENVIRONMENT_KEY_ID, DEFAULT_PROJECT, _digest(settings.api_key.get_secret_value()))


def _row(secret: str, name: str, project: str) -> ApiKey:
    return ApiKey(
        id=new_id("key-"), project=project, name=name, digest=_digest(secret), hint=f"...{secret[-4:]}"
    )


def _new_secret() -> str:
    return f"mt-{secrets.token_hex(32)}"


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
