"""Every setting, read from `MEGATUNE_*` variables, and the places that follow from the data folder."""

import fcntl
import json
import os
import re
import shutil
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from megatune_core.errors import ServiceError
from megatune_engine.spec import JudgeServer

HOST_PATTERN = r"([a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*\.?|\[[0-9a-f:.]+\])"
_LONGEST_SOCKET_PATH = 100
_BASE_URL = re.compile(rf"https?://{HOST_PATTERN}(:\d+)?(/[\w./%~:@-]*)?", re.ASCII | re.IGNORECASE)
_JUDGES_EXAMPLE = '{"big": {"base_url": "http://10.0.0.5:8000/v1", "model": "Qwen/Qwen3-32B"}}'


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MEGATUNE_", env_ignore_empty=True, frozen=True)

    data_dir: Path = Path("~/.local/share/megatune")
    database_url: str | None = Field(default=None, repr=False)
    broker_url: str | None = Field(default=None, repr=False)
    storage_url: str | None = Field(default=None, repr=False)
    models_dir: Path | None = None
    api_key: SecretStr | None = None
    url: str | None = None
    lease_seconds: float = Field(default=60, ge=1)
    stall_seconds: float = Field(default=1800, ge=1)
    keep_checkpoints: int = Field(default=3, ge=1)
    max_upload_bytes: int = Field(default=16 * 2**30, ge=1)
    max_queued_jobs: int = Field(default=1000, ge=1)
    host_share: float | None = Field(default=None, gt=0, le=1)
    allow_python_graders: bool = False
    judges: Annotated[dict[str, JudgeServer], NoDecode] = Field(default_factory=dict, repr=False)
    trust_remote_code: bool = False
    llama_cpp_dir: Path | None = None
    allow_hub_push: bool = False
    webhook_hosts: Annotated[tuple[str, ...], NoDecode] = ()

    @field_validator("data_dir", "models_dir", "llama_cpp_dir")
    @classmethod
    def _make_absolute(cls, folder: Path | None) -> Path | None:
        return folder and folder.expanduser().resolve()

    @field_validator("webhook_hosts", mode="before")
    @classmethod
    def _read_hosts(cls, given: Any) -> tuple[str, ...]:
        hosts = given.replace(",", " ").split() if isinstance(given, str) else given
        for host in hosts:
            if not re.fullmatch(rf"(\*\.)?{HOST_PATTERN}(:[1-9][0-9]{{0,4}})?", host.lower()):
                example = "hooks.example.com,*.example.org,10.0.0.5:8080,[::1]"
                raise ValueError(f"{host!r} is not a host. List them with no scheme or path, as in {example}")
        return tuple(host.lower() for host in hosts)

    @field_validator("judges", mode="before")
    @classmethod
    def _read_judges(cls, given: Any) -> dict[str, JudgeServer]:
        try:
            entries = json.loads(given) if isinstance(given, str) else given
        except json.JSONDecodeError as error:
            raise ValueError(
                f"it is not JSON, at character {error.pos + 1}. Write it as {_JUDGES_EXAMPLE}"
            ) from None
        if not isinstance(entries, dict):
            raise ValueError(f"it must map names to servers, as in {_JUDGES_EXAMPLE}")
        return {name: _judge_server(name, entry) for name, entry in entries.items()}

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{self.data_dir / 'megatune.db'}"

    @property
    def storage(self) -> str:
        return self.storage_url or str(self.data_dir / "storage")

    @property
    def broker(self) -> str:
        if self.broker_url:
            return self.broker_url
        if self.private_redis:
            return f"redis+socket://{self.redis_socket}"
        return f"sqla+sqlite:///{self.data_dir / 'broker.db'}"

    @property
    def private_redis(self) -> str | None:
        """The Redis that `megatune serve` starts, if no broker is set, one is installed and its socket's path fits."""
        if self.broker_url or len(bytes(self.redis_socket)) > _LONGEST_SOCKET_PATH:
            return None
        return shutil.which("redis-server") or shutil.which("valkey-server")

    @property
    def redis_socket(self) -> Path:
        return self.data_dir / "redis.sock"

    @property
    def scratch_dir(self) -> Path:
        return self.data_dir / "scratch"

    @property
    def outbox_dir(self) -> Path:
        return self.scratch_dir / "outbox"

    @property
    def key_file(self) -> Path:
        return self.data_dir / "api_key"

    @property
    def address_file(self) -> Path:
        """Holds the URL of the `megatune serve` that has it locked."""
        return self.data_dir / "address"

    @property
    def heartbeat_seconds(self) -> float:
        """How often a worker reports that it is alive, and how often expired leases are looked for."""
        return min(5, self.lease_seconds / 4)

    def retry_pause(self, retries: int) -> float:
        """Seconds before the next try after a transient fault: by default 15, doubling up to 15 minutes."""
        return self.lease_seconds * min(15, 2 ** min(retries, 8) / 4)

    def client_key(self) -> str | None:
        """The key that the command line uses."""
        if self.api_key:
            return self.api_key.get_secret_value()
        return self.key_file.read_text().strip() if self.key_file.exists() else None

    def local_url(self) -> str | None:
        """Where the service that is running on this data folder listens, if there is one."""
        if not self.address_file.exists():
            return None
        with self.address_file.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read() or None
        return None


def _judge_server(name: str, entry: Any) -> JudgeServer:
    """Check one entry of MEGATUNE_JUDGES. No error quotes a value, since that could be a misplaced key."""
    if not re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", name, re.ASCII):
        raise ValueError(
            "a judge's name may have letters, digits, '.', '-', '_' and one '/', as a model's does"
        )
    try:
        server = JudgeServer(**entry)
    except TypeError:
        raise ValueError(f"{name} must have base_url and model, and nothing else but api_key_env") from None
    if not (isinstance(server.model, str) and server.model.strip()):
        raise ValueError(f"the model of {name} must be the name that its server gives that model")
    if not _is_base_url(server.base_url):
        raise ValueError(
            f"the base_url of {name} must look like https://HOST:PORT/v1, with no password, query or /chat/completions"
        )
    variable = server.api_key_env
    if variable is not None and not (
        isinstance(variable, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable)
    ):
        raise ValueError(
            f"the api_key_env of {name} must be the name of an environment variable, and not the key"
        )
    return server


def _is_base_url(url: Any) -> bool:
    if not (isinstance(url, str) and _BASE_URL.fullmatch(url)):
        return False
    try:
        return urlsplit(url).port != 0 and not url.rstrip("/").endswith("/chat/completions")
    except ValueError:  # the port is too high, or the brackets hold no address
        return False


def read_settings(data_dir: Path | None = None) -> Settings:
    try:
        return Settings(data_dir=data_dir) if data_dir else Settings()
    except ValidationError as error:
        problems = (f"MEGATUNE_{str(item['loc'][0]).upper()}: {item['msg']}." for item in error.errors())
        raise ServiceError(" ".join(problems).replace("Value error, ", "")) from None


def load_settings(data_dir: Path | None = None) -> Settings:
    """`read_settings` for a server process: it also checks the judges' keys, and creates the data folder."""
    settings = read_settings(data_dir)
    for name, server in settings.judges.items():
        if server.api_key_env and not re.fullmatch(r"\s*[!-~]+\s*", os.environ.get(server.api_key_env, "")):
            raise ServiceError(
                f"MEGATUNE_JUDGES: the variable that the api_key_env of {name} names is not set, or holds no key."
            )
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        settings.scratch_dir.mkdir(exist_ok=True)
    except OSError as error:
        raise ServiceError(f"Cannot use {settings.data_dir} as the data folder: {error.strerror}.") from None
    return settings
