"""No Docker engine is needed: Compose resolves the files, and their commands then run as plain processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.client import Client
from testkit.processes import ROOT, Process, free_ports, program, wait_until
from testkit.servers import answers, run_postgresql, run_redis

SECRETS = {
    "MEGATUNE_API_KEY": "key-for-compose",
    "POSTGRES_PASSWORD": "for-postgres",
    "REDIS_PASSWORD": "for-redis",
}


def compose_config(*overrides, secrets=SECRETS):
    has_plugin = (
        shutil.which("docker")
        and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    compose = ["docker", "compose"] if has_plugin else [program("docker-compose")]
    files = [word for name in ("docker-compose.yml", *overrides) for word in ("--file", name)]
    command = [*compose, "--env-file", os.devnull, *files, "config", "--format", "json"]
    environment = {name: os.environ[name] for name in ("PATH", "HOME")} | secrets
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def services(*overrides):
    result = compose_config(*overrides)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    result = compose_config(secrets={name: value for name, value in SECRETS.items() if name != missing})
    assert result.returncode != 0
    assert missing in result.stderr


def test_only_the_api_is_published_and_nothing_runs_as_root():
    config = services()
    published = {
        name: [port["host_ip"] for port in each["ports"]] for name, each in config.items() if "ports" in each
    }
    assert published == {"api": ["127.0.0.1"]}
    assert {name for name, each in config.items() if "healthcheck" not in each} == {"migrate"}
    assert all("build" in each or each["user"] != "root" for each in config.values())
    assert "\nUSER 10001" in (ROOT / "docker/Dockerfile").read_text()


def test_the_worker_has_a_gpu_unless_told_otherwise():
    assert services()["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == [
        "gpu"
    ]
    assert "deploy" not in services("docker/compose.cpu.yml")["worker"]


def test_every_image_takes_its_torch_from_the_index_that_is_set():
    index = "https://download.pytorch.org/whl/cu126"
    config = json.loads(compose_config(secrets=SECRETS | {"TORCH_INDEX": index}).stdout)["services"]
    assert {each["build"]["args"]["TORCH_INDEX"] for each in config.values() if "build" in each} == {index}


def test_exports_find_the_images_llama_cpp_and_push_only_if_that_is_allowed():
    allowed = json.loads(compose_config(secrets=SECRETS | {"MEGATUNE_ALLOW_HUB_PUSH": "true"}).stdout)[
        "services"
    ]
    by_default, dockerfile = services(), (ROOT / "docker/Dockerfile").read_text()
    for name in ("api", "worker"):
        settings = by_default[name]["environment"]
        assert f"--from=llama-cpp /opt/llama.cpp {settings['MEGATUNE_LLAMA_CPP_DIR']}\n" in dockerfile
        assert settings["MEGATUNE_ALLOW_HUB_PUSH"] == "false"
        assert allowed[name]["environment"]["MEGATUNE_ALLOW_HUB_PUSH"] == "true"


def test_the_trackers_variables_in_the_manual_reach_the_api_and_not_the_worker():
    names = set(re.findall(r"`((?:WANDB|MLFLOW)_[A-Z_]+)", (ROOT / "docs/integrations.md").read_text()))
    given = dict.fromkeys(names - {"WANDB_DIR"}, "set")  # that one would be a path in the container
    config = json.loads(compose_config(secrets=SECRETS | given).stdout)["services"]
    assert "MLFLOW_DISABLE_TELEMETRY" in given
    assert given.items() <= config["api"]["environment"].items()
    assert given.keys().isdisjoint(config["worker"]["environment"])


def test_the_commands_and_settings_train_a_model(tmp_path, tiny_model_folder):
    config, (port,) = services("docker/compose.cpu.yml"), free_ports(1)
    with run_postgresql() as postgresql, run_redis(tmp_path, config["redis"]["command"][-1]) as redis:
        here = {
            "postgres:5432/megatune": postgresql.new_database().partition("@")[2],
            "redis:6379/0": redis.url.partition("@")[2],
            "/data": str(tmp_path / "data"),
            "/models": str(tiny_model_folder.parent),
            "0.0.0.0": "127.0.0.1",
            "8000": str(port),
            "127.0.0.1:8000/healthz')": f"127.0.0.1:{port}/healthz')",
        }

        def moved(text):
            old = max((old for old in here if text.endswith(old)), key=len, default=None)
            return text.removesuffix(old) + here[old] if old else text

        def environment(name):
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            return {"PATH": path} | {key: moved(value) for key, value in config[name]["environment"].items()}

        def start(name):
            return Process(
                map(moved, config[name]["command"]), tmp_path / f"{name}.log", env=environment(name)
            )

        def is_healthy(name):
            command = [moved(word) for word in config[name]["healthcheck"]["test"][1:]]
            return subprocess.run(command, env=environment(name), capture_output=True).returncode == 0

        subprocess.run(config["migrate"]["command"], env=environment("migrate"), check=True)
        assert not is_healthy("worker")
        with start("api") as api, start("worker") as worker:
            client = Client(f"http://127.0.0.1:{port}", SECRETS["MEGATUNE_API_KEY"])
            wait_until(lambda: answers(f"{client.url}/healthz"), api.log.read_text)
            assert client.train(tiny_model_folder.name, max_steps=2)["step"] == 2
            assert is_healthy("api")
            assert is_healthy("worker")
            assert worker.stop(signal.SIGTERM) == api.stop(signal.SIGTERM) == 0
    logs = api.log.read_text() + worker.log.read_text()
    assert [secret for secret in SECRETS.values() if secret in logs] == []
