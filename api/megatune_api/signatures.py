"""Links that open one path for a while without a key. Each is signed by its key, so it dies with it."""

import hmac
import re
import time
from urllib.parse import quote

from megatune_core import keys
from megatune_core.errors import AuthenticationError
from megatune_core.service import Service

_SIGNATURE = re.compile(r"(key-\w+)\.(\d{1,12})\.([0-9a-f]{64})", re.ASCII)


def signed_url(caller: keys.Caller, path: str, expires_at: int) -> str:
    return f"{quote(path)}?signature={caller.key_id}.{expires_at}.{_code(caller, path, expires_at)}"


def signer_of(service: Service, path: str, signature: str) -> keys.Caller:
    if parts := _SIGNATURE.fullmatch(signature):
        key_id, expires_at, code = parts[1], int(parts[2]), parts[3]
        caller = keys.caller_with_key_id(service.db, service.settings, key_id)
        if caller and time.time() < expires_at and hmac.compare_digest(code, _code(caller, path, expires_at)):
            return caller
    raise AuthenticationError(
        "This link has expired, or is not valid. Ask for a new one.", code="invalid_link"
    )


def _code(caller: keys.Caller, path: str, expires_at: int) -> str:
    return hmac.new(caller.digest.encode(), f"{expires_at} {path}".encode(), "sha256").hexdigest()
