"""Webhook endpoints, as OpenAI's SDK sends and reads them, and their deliveries."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, Field

from megatune_api.schemas.common import Page, RequestModel, ResponseModel, Timestamp
from megatune_api.schemas.integrations import Text
from megatune_core.db.integration_tables import Delivery, DeliveryStatus, Webhook
from megatune_core.integrations.webhooks.endpoints import SECRET_PREFIX
from megatune_core.jobs.scheduling.announcements import EVENT_TYPES

if TYPE_CHECKING:
    EventType = str
else:
    EventType = Literal[*EVENT_TYPES.values()]

_Name = Annotated[Text, Field(max_length=256)]
_Url = Annotated[str, Field(max_length=2048, description="On a host in MEGATUNE_WEBHOOK_HOSTS.")]
_EventTypes = Annotated[
    list[EventType], Field(min_length=1), AfterValidator(lambda types: list(dict.fromkeys(types)))
]


class WebhookRequest(RequestModel):
    name: _Name
    url: _Url
    event_types: _EventTypes


class WebhookChange(RequestModel):
    name: _Name | None = None
    url: _Url | None = None
    event_types: _EventTypes | None = None


class RotationRequest(RequestModel):
    keep_old_secret_active_for_24_hours: bool = False


class WebhookTestRequest(RequestModel):
    event_type: EventType


class WebhookObject(ResponseModel):
    id: str
    object: Literal["webhook_endpoint"] = "webhook_endpoint"
    name: str
    url: str
    event_types: list[str]
    signing_secret_hint: str
    created_at: Timestamp
    updated_at: Timestamp


class WebhookWithSecret(WebhookObject):
    signing_secret: str = Field(repr=False, description="Shown only when it is created or rotated.")


class WebhookPage(Page[WebhookObject]):
    first_id: str | None
    last_id: str | None


class WebhookTestResult(ResponseModel):
    object: Literal["webhook_endpoint.test"] = "webhook_endpoint.test"
    webhook_endpoint_id: str
    event_type: str
    status_code: int
    success: Literal[True] = Field(default=True, description="The receiver answered, with whatever status.")


class EventTypeList(ResponseModel):
    object: Literal["list"] = "list"
    data: list[str]


class DeliveryObject(ResponseModel):
    id: str = Field(description="Sent as the header webhook-id.")
    object: Literal["webhook_endpoint.delivery"] = "webhook_endpoint.delivery"
    event_id: str
    event_type: str
    job_id: str
    created_at: Timestamp
    status: DeliveryStatus
    attempts: int
    attempted_at: Timestamp | None
    next_attempt_at: Timestamp | None
    status_code: int | None = Field(description="The receiver's answer to the last attempt, if it gave one.")
    error: str | None = Field(description="Why the last attempt failed.")


def webhook_object(endpoint: Webhook) -> WebhookObject:
    hint = f"{SECRET_PREFIX}...{endpoint.secret[-4:]}"
    return WebhookObject.model_validate(vars(endpoint) | {"signing_secret_hint": hint})


def webhook_with_secret(endpoint: Webhook) -> WebhookWithSecret:
    return WebhookWithSecret(**dict(webhook_object(endpoint)), signing_secret=endpoint.secret)


def delivery_object(delivery: Delivery) -> DeliveryObject:
    derived = {
        # `retries` counts the attempts that failed.
        "attempts": delivery.retries + (delivery.status == DeliveryStatus.DELIVERED),
        "next_attempt_at": delivery.deferred_until,
    }
    return DeliveryObject.model_validate(vars(delivery) | derived)
