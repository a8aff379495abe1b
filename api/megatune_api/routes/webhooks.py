"""`/v1/webhook_endpoints`"""

from collections.abc import Sequence
from typing import TypeVar

from fastapi import APIRouter
from sqlalchemy import select
from starlette.concurrency import run_in_threadpool

from megatune_api.dependencies import Paging, PagingDep, Project, ServiceDep
from megatune_api.lanes import LIST_TURN, WEBHOOK_TEST_TURN
from megatune_api.schemas.common import Deleted, Page, page_of
from megatune_api.schemas.webhooks import (
    DeliveryObject,
    EventTypeList,
    RotationRequest,
    WebhookChange,
    WebhookObject,
    WebhookPage,
    WebhookRequest,
    WebhookTestRequest,
    WebhookTestResult,
    WebhookWithSecret,
    delivery_object,
    webhook_object,
    webhook_with_secret,
)
from megatune_core.db.integration_tables import Delivery, Webhook
from megatune_core.integrations.webhooks import endpoints, sending
from megatune_core.jobs.scheduling.announcements import EVENT_TYPES
from megatune_core.service import Service

router = APIRouter(prefix="/v1", tags=["Webhooks"])

_Row = TypeVar("_Row", Webhook, Delivery)


@router.get("/webhook_event_types")
def list_webhook_event_types() -> EventTypeList:
    """The events that an endpoint can subscribe to."""
    return EventTypeList(data=list(EVENT_TYPES.values()))


@router.post("/webhook_endpoints")
def create_webhook(service: ServiceDep, project: Project, body: WebhookRequest) -> WebhookWithSecret:
    """Have a URL called when a job of this project ends."""
    return webhook_with_secret(endpoints.create(service, project, body.name, body.url, body.event_types))


@router.get("/webhook_endpoints")
def list_webhooks(service: ServiceDep, project: Project, paging: PagingDep) -> WebhookPage:
    """The project's webhook endpoints, newest first."""
    page = page_of(_newest(service, Webhook, paging, project=project), paging.limit, webhook_object)
    first_id, last_id = (page.data[0].id, page.data[-1].id) if page.data else (None, None)
    return WebhookPage(data=page.data, has_more=page.has_more, first_id=first_id, last_id=last_id)


@router.get("/webhook_endpoints/{endpoint_id}")
def get_webhook(service: ServiceDep, project: Project, endpoint_id: str) -> WebhookObject:
    """One endpoint. Only the last four characters of its signing secret are shown."""
    return webhook_object(service.db.find(Webhook, project, endpoint_id))


@router.post("/webhook_endpoints/{endpoint_id}")
def update_webhook(
    service: ServiceDep, project: Project, endpoint_id: str, body: WebhookChange
) -> WebhookObject:
    """Change an endpoint's name, URL or event types. Deliveries that are still pending go to the new URL."""
    return webhook_object(endpoints.change(service, project, endpoint_id, body.model_dump(exclude_none=True)))


@router.delete("/webhook_endpoints/{endpoint_id}")
def delete_webhook(service: ServiceDep, project: Project, endpoint_id: str) -> Deleted:
    """Delete an endpoint with its deliveries, pending ones too."""
    endpoints.delete(service, project, endpoint_id)
    return Deleted(id=endpoint_id, object="webhook_endpoint.deleted")


@router.post("/webhook_endpoints/{endpoint_id}/rotate_secret")
def rotate_webhook_secret(
    service: ServiceDep, project: Project, endpoint_id: str, body: RotationRequest | None = None
) -> WebhookWithSecret:
    """Replace an endpoint's signing secret. The new one is shown only in this reply."""
    keep_old = body is not None and body.keep_old_secret_active_for_24_hours
    return webhook_with_secret(endpoints.rotate_secret(service, project, endpoint_id, keep_old))


@router.post("/webhook_endpoints/{endpoint_id}/test", dependencies=[WEBHOOK_TEST_TURN])
async def test_webhook(
    service: ServiceDep, project: Project, endpoint_id: str, body: WebhookTestRequest
) -> WebhookTestResult:
    """Send a sample event now, once. If the receiver does not answer, this is a 502 that says why."""
    endpoint = await run_in_threadpool(service.db.find, Webhook, project, endpoint_id)
    status_code = await sending.send(service.settings, endpoint, sending.sample(body.event_type))
    return WebhookTestResult(
        webhook_endpoint_id=endpoint_id, event_type=body.event_type, status_code=status_code
    )


@router.get("/webhook_endpoints/{endpoint_id}/deliveries", dependencies=[LIST_TURN])
def list_webhook_deliveries(
    service: ServiceDep, project: Project, endpoint_id: str, paging: PagingDep
) -> Page[DeliveryObject]:
    """An endpoint's deliveries, newest first, each with the result of its last attempt."""
    service.db.find(Webhook, project, endpoint_id)
    return page_of(_newest(service, Delivery, paging, webhook_id=endpoint_id), paging.limit, delivery_object)


def _newest(service: Service, table: type[_Row], paging: Paging, **where: str) -> Sequence[_Row]:
    query = select(table).filter_by(**where).order_by(table.id.desc()).limit(paging.limit + 1)
    with service.db.read() as session:
        return session.scalars(query.where(table.id < paging.after) if paging.after else query).all()
