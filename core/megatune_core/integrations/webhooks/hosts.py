"""Which URLs the operator lets webhooks call."""

import re

import httpx

from megatune_core.errors import InvalidRequestError
from megatune_core.settings import HOST_PATTERN, Settings

_DEFAULT_PORTS = {"http": 80, "https": 443}


def allowed_url(settings: Settings, text: str) -> httpx.URL:
    """Call the URL that this returns: another parser might find another host in the same text."""
    url, host, port = _parse(text)
    if not settings.webhook_hosts:
        message = "Webhooks are off. The operator turns them on by listing hosts in MEGATUNE_WEBHOOK_HOSTS."
        raise InvalidRequestError(message, param="url", code="host_not_allowed")
    wildcards = [f"*{host[dot.start() :]}" for dot in re.finditer(r"\.", host)]
    entries = {entry for name in (host, *wildcards) for entry in (name, f"{name}:{port}")}
    if entries.isdisjoint(settings.webhook_hosts):
        message = f"{host}:{port} is not in MEGATUNE_WEBHOOK_HOSTS. Ask the operator to add it."
        raise InvalidRequestError(message, param="url", code="host_not_allowed")
    return url


def _parse(text: str) -> tuple[httpx.URL, str, int]:
    """The URL, its host as the setting spells it, and its port."""
    malformed = InvalidRequestError(
        "url must look like https://host/path or http://host:8080/path.", param="url"
    )
    try:
        url = httpx.URL(text)
        host = url.raw_host.decode("ascii").lower()
        host = f"[{host}]" if ":" in url.host else host
    except (httpx.InvalidURL, ValueError):  # `host` raises a ValueError on bad punycode
        raise malformed from None
    if url.scheme not in _DEFAULT_PORTS or not re.fullmatch(HOST_PATTERN, host):
        raise malformed
    port = _DEFAULT_PORTS[url.scheme] if url.port is None else url.port
    if not 0 < port < 2**16:
        raise malformed
    if url.userinfo:
        raise InvalidRequestError(
            "url may not hold a user or a password. Have the receiver check the signature.", param="url"
        )
    return url, host, port
