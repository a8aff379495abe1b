"""Real servers on loopback: Redis, PostgreSQL and S3."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from testkit.processes import Process, free_ports, program, wait_until


def accepts_connections(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, verify=False).is_success  # plain HTTP: no certificates to load
    return False


def active_tasks(broker_url):
    """What `celery inspect active` lists for each worker that answers in time."""
    command = [sys.executable, "-m", "celery", "--broker", broker_url, "inspect", "active", "--json"]
    output = subprocess.run([*command, "--timeout", "3"], capture_output=True, text=True).stdout
    return json.loads(output or "{}")


@contextmanager
def run_redis(folder, password=""):
    (port,) = free_ports(1)
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port]
    command += ["--save", "", "--requirepass", password]
    with Process(command, folder / "redis.log", lambda: accepts_connections(port), cwd=folder) as server:
        credentials = f":{password}@" if password else ""
        server.url = f"redis://{credentials}127.0.0.1:{port}/0"
        yield server


@contextmanager
def run_postgresql():
    import psycopg

    binaries = Path(program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin")))).parent
    (port,) = free_ports(1)
    address = f"postgresql://megatune@127.0.0.1:{port}"

    def execute(statement):
        with (
            suppress(psycopg.OperationalError),
            psycopg.connect(f"{address}/postgres", autocommit=True) as connection,
        ):
            return connection.execute(statement)

    def new_database():
        name = f"test_{secrets.token_hex(4)}"
        assert execute(f"CREATE DATABASE {name}")
        return f"{address}/{name}"

    # It refuses to run as root, and another user cannot enter pytest's folders.
    with tempfile.TemporaryDirectory(prefix="megatune-postgresql-") as name:
        folder, options = Path(name), {"cwd": name}
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        initdb = [binaries / "initdb", "-Ddata", "-Umegatune", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        subprocess.run(initdb, check=True, capture_output=True, **options)
        command = [binaries / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
        with Process(command, folder / "log", lambda: execute("SELECT 1"), **options) as server:
            server.new_database = new_database
            try:
                yield server
            finally:
                server.stop(signal.SIGQUIT)


@contextmanager
def run_s3(folder):
    """SeaweedFS, with one bucket. Its `environment` points a process at it, and at nothing else."""
    import s3fs

    key, secret = "megatune", secrets.token_hex(16)
    identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        *(program("weed"), "server", "-s3", "-s3.config=s3.json", "-dir=.", "-ip=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=32"),
        *("-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with Process(
        command, folder / "s3.log", lambda: accepts_connections(ports["s3.port"]), cwd=folder
    ) as server:
        server.files = s3fs.S3FileSystem(
            key=key,
            secret=secret,
            endpoint_url=endpoint,
            client_kwargs={"region_name": "us-east-1"},
            use_listings_cache=False,
        )

        def takes_writes():
            with suppress(OSError):
                server.files.makedirs("megatune", exist_ok=True)
                server.files.pipe("megatune/ready", b"yes")
                return True

        wait_until(takes_writes, server.log.read_text, pause=0.5)
        server.url = "s3://megatune/storage"
        server.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        yield server
