"""Logs as one JSON object a line, or as plain lines on a terminal, each with its job and request ids."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType

from megatune_core.processes.redaction import redact

_context: ContextVar[Mapping[str, str]] = ContextVar("log_context", default=MappingProxyType({}))


@contextmanager
def log_context(**ids: str) -> Iterator[None]:
    token = _context.set({**_context.get(), **ids})
    try:
        yield
    finally:
        _context.reset(token)


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=not sys.stderr.isatty()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("megatune_api", "megatune_cli", "megatune_core", "megatune_worker"):
        logging.getLogger(package).setLevel(logging.INFO)


class _Formatter(logging.Formatter):
    """A record's `extra={"fields": {...}}` joins the ids of its context."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        message = redact(super().format(record))
        fields = {**_context.get(), **getattr(record, "fields", {})}
        if self._as_json:
            head = {"time": moment.isoformat(), "level": record.levelname.lower(), "logger": record.name}
            return json.dumps({**head, "message": message, **fields})
        details = "".join(f" {name}={value}" for name, value in fields.items())
        return f"{moment.astimezone():%H:%M:%S} {record.levelname:<7} {message}{details}"
