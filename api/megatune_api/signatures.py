"""Links that open one path for a while without a key.

A link's HMAC key has two parts. One is the API key's digest, so the link stops working when that key is revoked.
The other is a secret kept in the file storage, so a copy of the database is not enough to forge a link.
"""

import hmac
import re
import secrets
import time
from urllib.parse import quote

from megatune_core import keys
from megatune_core.errors import AuthenticationError
from megatune_core.service import Service

_SIGNATURE = re.compile(r"(key-\w+)\.(\d{1,12})\.([0-9a-f]{64})", re.ASCII)
_SECRET_KEY = "links/secret"  # its place in the storage
_SECRET_BYTES = 32


def signed_url(service: Service, caller: keys.Caller, path: str, expires_at: int) -> str:
    return f"{quote(path)}?signature={caller.key_id}.{expires_at}.{_hmac(service, caller, path, expires_at)}"


def verify(service: Service, path: str, signature: str) -> keys.Caller:
    if (parts := _SIGNATURE.fullmatch(signature)) and time.time() < (expires_at := int(parts[2])):
        caller = keys.caller_with_key_id(service.db, service.settings, parts[1])
        if caller and hmac.compare_digest(parts[3], _hmac(service, caller, path, expires_at)):
            return caller
    raise AuthenticationError(
        "This link has expired, or is not valid. Ask for a new one.", code="invalid_link"
    )


def _hmac(service: Service, caller: keys.Caller, path: str, expires_at: int) -> str:
    key = _secret(service) + caller.digest.encode()
    return hmac.new(key, f"{expires_at} {path}".encode(), "sha256").hexdigest()


def _secret(service: Service) -> bytes:
    if service.storage.size(_SECRET_KEY) != _SECRET_BYTES:
        with service.db.write(lock="links"), service.scratch() as folder:
            if service.storage.size(_SECRET_KEY) != _SECRET_BYTES:
                (folder / "secret").write_bytes(secrets.token_bytes(_SECRET_BYTES))
                service.storage.put(folder / "secret", _SECRET_KEY)
    return b"".join(service.storage.read(_SECRET_KEY, 0, _SECRET_BYTES))
