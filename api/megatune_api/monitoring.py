"""Request ids, the access log and Prometheus metrics."""

import logging
import secrets
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from megatune_api import errors
from megatune_core.db.tables import Job
from megatune_core.jobs.scheduling import workers
from megatune_core.jobs.scheduling.lifecycle import Status
from megatune_core.processes.logs import log_context
from megatune_core.service import Service
from megatune_engine.system.disk_space import free_bytes

log = logging.getLogger(__name__)

_HEADERS = {
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    # Without this, a browser may mix the dashboard's old and new modules after an upgrade.
    "cache-control": "no-cache",
}


class MetricsCollector(Collector):
    """Jobs and workers are counted in the database, so every API process gives the same figures."""

    def __init__(self, service: Service) -> None:
        self._db = service.db
        self._data_dir = service.settings.data_dir
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.request_seconds = Histogram(
            "megatune_http_request_seconds", "Time to answer", ["route", "status"], registry=self.registry
        )

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self._db.read() as session:
            counts = dict(session.execute(select(Job.status, func.count()).group_by(Job.status)).all())
            states = [state for _, state, _ in workers.list_all(session)]
            oldest = session.scalar(select(func.min(Job.created_at)).filter_by(status=Status.QUEUED))
            running = session.scalars(select(Job.latest_metrics).filter_by(status=Status.RUNNING)).all()
        yield _by_status("megatune_jobs", "Jobs", {status: counts.get(status, 0) for status in Status})
        yield _by_status(
            "megatune_workers", "Workers", {state: states.count(state) for state in workers.STATES}
        )
        age = time.time() - oldest if oldest else 0
        yield GaugeMetricFamily("megatune_oldest_queued_job_seconds", "Age of the oldest queued job", age)
        speed = sum(metrics.get("tokens_per_second") or 0 for metrics in running)
        yield GaugeMetricFamily("megatune_tokens_per_second", "Speed of all running jobs together", speed)
        free = free_bytes(self._data_dir)
        yield GaugeMetricFamily("megatune_disk_free_bytes", "Free space on the data folder's disk", free)


class MonitoringMiddleware:
    """Logs and times each request, turns an exception into an error response, and adds the id and common headers."""

    def __init__(self, app: ASGIApp, metrics: MetricsCollector) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id, began, status = f"req_{secrets.token_hex(12)}", time.perf_counter(), 0

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update({**_HEADERS, "x-request-id": request_id})
            await send(message)

        with log_context(request_id=request_id):
            try:
                await self._app(scope, receive, send_with_headers)
            except ClientDisconnect:
                pass
            except Exception as error:
                if status:
                    raise  # the status has been sent, so only closing the connection can signal the failure
                await errors.error_response(error)(scope, receive, send_with_headers)
            finally:
                self._record(scope, status, time.perf_counter() - began)
        return None

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "name", None) or "none"
        self._metrics.request_seconds.labels(route, status).observe(seconds)
        is_routine = scope["method"] in ("GET", "HEAD") and status < 400
        fields = {"status": status, "seconds": round(seconds, 4)}
        if job_id := scope.get("path_params", {}).get("job_id"):
            fields["job_id"] = job_id
        level = logging.DEBUG if is_routine else logging.INFO
        log.log(level, "%s %r", scope["method"], scope["path"], extra={"fields": fields})


def _by_status(name: str, description: str, counts: dict[str, int]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, description, labels=["status"])
    for status, count in counts.items():
        gauge.add_metric([status], count)
    return gauge
