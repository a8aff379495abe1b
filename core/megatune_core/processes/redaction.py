"""Keeps the service's secrets out of logs, events and child processes."""

import json
import os
import re
from contextlib import suppress

_SECRET_VARIABLES = (
    "MEGATUNE_API_KEY",
    "HF_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "PGPASSWORD",
    "WANDB_API_KEY",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "DATABRICKS_TOKEN",
    "DATABRICKS_CLIENT_SECRET",
)
_TRACKER_PREFIXES = ("WANDB_", "MLFLOW_", "DATABRICKS_")
_SERVICE_PREFIXES = ("MEGATUNE_", "AWS_", "FSSPEC_", "PG", "POSTGRES_", "REDIS_", *_TRACKER_PREFIXES)
_SECRET_SHAPES = re.compile(r"\bmt-[0-9a-f]{64}|\bhf_[A-Za-z0-9]{30,}|\bwhsec_[A-Za-z0-9+/]{30,}=*")
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s@]+@")
_SHORTEST_SECRET = 8  # anything shorter would match ordinary words


def redact(text: str) -> str:
    variables = [*_SECRET_VARIABLES, *_of_judges("api_key_env")]
    values = [os.environ.get(name, "").strip() for name in variables]
    for secret in values + _of_judges("base_url"):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return _URL_PASSWORD.sub(r"\1***@", _SECRET_SHAPES.sub("***", text))


def environment_for_engine() -> dict[str, str]:
    """The engine needs `HF_TOKEN` and the judges' keys, but nothing for the database, broker, storage or trackers."""
    keys = _of_judges("api_key_env")
    return {
        name: value
        for name, value in os.environ.items()
        if name in keys or not name.startswith(_SERVICE_PREFIXES)
    }


def tracker_variables() -> dict[str, str]:
    """Without empty ones, which Compose passes for those that are not set, and which the clients would refuse."""
    return {name: value for name, value in os.environ.items() if name.startswith(_TRACKER_PREFIXES) and value}


def _of_judges(field: str) -> list[str]:
    """One field of every server in MEGATUNE_JUDGES.

    Importing `Settings` would slow the start of every child. A malformed value is ignored here, and refused there.
    """
    with suppress(ValueError, AttributeError):
        servers = json.loads(os.environ.get("MEGATUNE_JUDGES", "{}")).values()
        return [value for server in servers if isinstance(value := server.get(field), str)]
    return []
