"""Sends the stored deliveries, each at least once. Any number of processes may do so at once."""

import asyncio
import logging
import time

import httpx
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from megatune_core.db.columns import Now
from megatune_core.db.integration_tables import Delivery, DeliveryStatus, Webhook
from megatune_core.errors import ServiceError
from megatune_core.integrations.webhooks import sending
from megatune_core.service import Service

log = logging.getLogger(__name__)

_RETRY_SECONDS = 3 * 24 * 3600
_KEPT_SECONDS = 7 * 24 * 3600

_IS_DUE = (Delivery.status == DeliveryStatus.PENDING) & Delivery.is_due()


def due(service: Service) -> dict[str, str]:
    """The oldest delivery that is due, by endpoint."""
    oldest = select(Delivery.webhook_id, func.min(Delivery.id)).where(_IS_DUE).group_by(Delivery.webhook_id)
    with service.db.read() as session:
        return dict(session.execute(oldest).all())


def attempt(service: Service, delivery_id: str) -> None:
    """If this process dies meanwhile, the delivery is due again once its lease ends."""
    with service.db.write() as session:
        delivery = session.scalar(select(Delivery).filter_by(id=delivery_id).where(_IS_DUE).with_for_update())
        if delivery is None:
            return
        delivery.deferred_until = Now() + sending.TIMEOUT_SECONDS + service.settings.lease_seconds
        endpoint = session.get_one(Webhook, delivery.webhook_id)
    try:
        status_code = asyncio.run(sending.send(service.settings, endpoint, delivery))
    except ServiceError as error:
        _record(service, delivery_id, None, str(error))
    else:
        _record(service, delivery_id, status_code, _problem_with(status_code))


def remove_old(session: Session) -> None:
    has_ended = Delivery.status.in_([DeliveryStatus.DELIVERED, DeliveryStatus.FAILED])
    session.execute(delete(Delivery).where(has_ended, Delivery.attempted_at < time.time() - _KEPT_SECONDS))


def _problem_with(status_code: int) -> str | None:
    if httpx.codes.is_success(status_code):
        return None
    answer = f"{status_code} {httpx.codes.get_reason_phrase(status_code)}".rstrip()
    advice = (
        " Redirects are not followed: give the final URL." if httpx.codes.is_redirect(status_code) else ""
    )
    return f"The receiver answered {answer}.{advice}"


def _record(service: Service, delivery_id: str, status_code: int | None, problem: str | None) -> None:
    with service.db.write() as session:
        delivery = session.get(Delivery, delivery_id, with_for_update=True)
        if delivery is None or delivery.status == DeliveryStatus.DELIVERED:
            return  # its endpoint is gone, or this process outlasted its lease and another has sent it
        delivery.attempted_at = now = time.time()
        delivery.status_code, delivery.error, delivery.deferred_until = status_code, problem, None
        if problem is None:
            delivery.status = DeliveryStatus.DELIVERED
            return
        if now - delivery.created_at < _RETRY_SECONDS:
            delivery.deferred_until = Now() + service.settings.retry_pause(delivery.retries)
        else:
            delivery.status = DeliveryStatus.FAILED
        delivery.retries += 1
    # Without the URL, whose path may be a secret of the receiver's.
    fields = {"job_id": delivery.job_id, "webhook_id": delivery.webhook_id}
    log.warning("A webhook was not delivered. %s", problem, extra={"fields": fields})
