"""One signed call to an endpoint, in the Standard Webhooks form that OpenAI's SDK verifies."""

import asyncio
import base64
import hmac
import json
import os
import ssl
import time
from functools import cache

import httpx

from megatune_core.db.integration_tables import Delivery, Webhook
from megatune_core.db.tables import new_id
from megatune_core.errors import ServiceError
from megatune_core.integrations.webhooks import endpoints
from megatune_core.integrations.webhooks.hosts import allowed_url
from megatune_core.settings import Settings

TIMEOUT_SECONDS = 10


class NoAnswerError(ServiceError):
    status = 502
    code = "webhook_unreachable"


async def send(settings: Settings, endpoint: Webhook, delivery: Delivery) -> int:
    """The status of the answer, whose body is never read.

    This is a coroutine for the sake of its deadline. httpx's own timeouts start again with each byte that arrives.
    """
    url, body = allowed_url(settings, endpoint.url), _body(delivery)
    headers = _headers(delivery.id, body, endpoints.active_secrets(endpoint))
    try:
        async with (
            asyncio.timeout(TIMEOUT_SECONDS),
            httpx.AsyncClient(verify=_tls(), timeout=None, follow_redirects=False) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            return response.status_code
    except TimeoutError:
        raise NoAnswerError(f"{url.host} did not answer within {TIMEOUT_SECONDS} seconds.") from None
    except httpx.RemoteProtocolError:  # its text would quote whatever listens on that port
        raise NoAnswerError(f"{url.host} gave no valid HTTP answer.") from None
    except (httpx.HTTPError, OSError) as error:
        raise NoAnswerError(f"Cannot reach {url.host}: {_root_cause(error)}.") from None


def sample(event_type: str) -> Delivery:
    """For a test of an endpoint. It is not stored."""
    return Delivery(
        id=new_id("wh_"),
        created_at=time.time(),
        event_id=new_id("evt_"),
        event_type=event_type,
        job_id="ftjob-sample",
    )


def _body(delivery: Delivery) -> bytes:
    event = {
        "id": delivery.event_id,
        "object": "event",
        "type": delivery.event_type,
        "created_at": int(delivery.created_at),
        "data": {"id": delivery.job_id},
    }
    return json.dumps(event).encode()


def _headers(delivery_id: str, body: bytes, secrets: list[str]) -> dict[str, str]:
    """Each attempt is signed anew, since receivers refuse a timestamp that is minutes old."""
    timestamp = str(int(time.time()))
    signed = f"{delivery_id}.{timestamp}.".encode() + body
    keys = (base64.b64decode(secret.removeprefix(endpoints.SECRET_PREFIX)) for secret in secrets)
    signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)
    return {
        "content-type": "application/json",
        "user-agent": "MegaTune",
        "webhook-id": delivery_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
    }


def _root_cause(error: BaseException) -> str:
    """httpx itself says only "All connection attempts failed", or nothing."""
    if isinstance(error, ExceptionGroup):  # one for each of the host's addresses
        return _root_cause(error.exceptions[0])
    if cause := error.__cause__ or error.__context__:
        return _root_cause(cause)
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return str(error).rstrip(".") or type(error).__name__


@cache
def _tls() -> ssl.SSLContext:
    """Loading the certificates costs more than a delivery."""
    return httpx.create_ssl_context()
