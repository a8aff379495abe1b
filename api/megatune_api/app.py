"""Puts the API together."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from anyio.to_thread import current_default_thread_limiter
from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer

from megatune_api import dashboard_routes, errors, lanes, routes
from megatune_api.job_watcher import JobWatcher
from megatune_api.monitoring import MetricsCollector, MonitoringMiddleware
from megatune_api.openapi import MegaTuneApp
from megatune_api.request_checks import RequestCheckMiddleware
from megatune_api.schemas.common import ErrorReply
from megatune_core import housekeeping
from megatune_core.service import Service


def create_app(service: Service) -> FastAPI:
    app = MegaTuneApp(
        title="MegaTune",
        summary="Self-hosted fine-tuning, compatible with OpenAI's fine-tuning API.",
        version="1",
        docs_url=None,  # these pages load their scripts from other sites
        redoc_url=None,
        lifespan=_lifespan,
        generate_unique_id_function=lambda route: route.name,
        responses={"default": {"model": ErrorReply, "description": "An error"}},
    )
    app.state.service = service
    app.state.closing = threading.Event()
    app.state.metrics = MetricsCollector(service)
    app.state.slots = {lane: lanes.Slots(lane) for lane in lanes.ALL}
    app.state.job_watcher = JobWatcher(service.db, app.state.closing)

    # RequestCheckMiddleware checks the key. This dependency only tells OpenAPI that one is needed.
    bearer = Depends(HTTPBearer(auto_error=False))
    for module in routes.NEEDING_A_KEY:
        app.include_router(module.router, dependencies=[bearer])
    app.include_router(routes.system.open_router)
    dashboard_routes.install(app)

    errors.install(app)
    app.add_middleware(RequestCheckMiddleware, service=service)
    app.add_middleware(MonitoringMiddleware, metrics=app.state.metrics)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    # The lanes get threads of their own, so that other requests still find one when every lane is full.
    current_default_thread_limiter().total_tokens += lanes.MOST_THREADS
    senders = housekeeping.start(app.state.service, app.state.closing)
    try:
        yield
    finally:
        app.state.closing.set()
        app.state.service.forks.close()
        senders.drain()
