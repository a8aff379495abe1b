"""What a user can do to a webhook endpoint."""

import base64
import secrets
import time
from typing import Any

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from megatune_core.db.database import find
from megatune_core.db.integration_tables import Webhook
from megatune_core.db.tables import new_id
from megatune_core.errors import InvalidRequestError
from megatune_core.integrations.webhooks.hosts import allowed_url
from megatune_core.service import Service

MOST_PER_PROJECT = 20
SECRET_PREFIX = "whsec_"
_OLD_SECRET_SECONDS = 24 * 3600


def create(service: Service, project: str, name: str, url: str, event_types: list[str]) -> Webhook:
    allowed_url(service.settings, url)
    with service.db.write(lock=project) as session:
        if (session.scalar(select(func.count()).where(Webhook.project == project)) or 0) >= MOST_PER_PROJECT:
            raise InvalidRequestError(
                f"This project has {MOST_PER_PROJECT} webhook endpoints, which is the limit. Delete one first."
            )
        now = time.time()
        endpoint = Webhook(
            id=new_id("whe_"),
            project=project,
            created_at=now,
            updated_at=now,
            name=name,
            url=url,
            event_types=event_types,
            secret=_new_secret(),
        )
        session.add(endpoint)
    return endpoint


def change(service: Service, project: str, endpoint_id: str, fields: dict[str, Any]) -> Webhook:
    with service.db.write() as session:
        endpoint = find(session, Webhook, project, endpoint_id, lock=True)
        if "url" in fields:
            allowed_url(service.settings, fields["url"])
        for name, value in fields.items():
            setattr(endpoint, name, value)
        if session.is_modified(endpoint):
            endpoint.updated_at = time.time()
    return endpoint


def rotate_secret(service: Service, project: str, endpoint_id: str, keep_old: bool) -> Webhook:
    with service.db.write() as session:
        endpoint = find(session, Webhook, project, endpoint_id, lock=True)
        endpoint.updated_at = time.time()
        endpoint.old_secret = endpoint.secret if keep_old else None
        endpoint.old_secret_expires_at = endpoint.updated_at + _OLD_SECRET_SECONDS if keep_old else None
        endpoint.secret = _new_secret()
    return endpoint


def delete(service: Service, project: str, endpoint_id: str) -> None:
    with service.db.write(frees_space=True) as session:
        session.delete(find(session, Webhook, project, endpoint_id, lock=True))


def active_secrets(endpoint: Webhook) -> list[str]:
    if endpoint.old_secret and time.time() < (endpoint.old_secret_expires_at or 0):
        return [endpoint.secret, endpoint.old_secret]
    return [endpoint.secret]


def forget_old_secrets(session: Session) -> None:
    expired = update(Webhook).where(Webhook.old_secret_expires_at < time.time())
    session.execute(expired.values(old_secret=None, old_secret_expires_at=None))


def _new_secret() -> str:
    return SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
