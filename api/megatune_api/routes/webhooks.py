"""`/v1/webhook_endpoints`"""

from fastapi import APIRouter

router = APIRouter(prefix="/v1/webhook_endpoints", tags=["Webhooks"])
