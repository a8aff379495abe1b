"""The whole service on loopback: a real API and real workers."""

import os
import secrets
import sys
from contextlib import ExitStack, contextmanager

from megatune_core import keys
from megatune_core.db.database import Database
from megatune_core.settings import Settings
from testkit.client import Client
from testkit.forks import ForkedProcess, engine_server
from testkit.processes import ROOT, Process, free_ports, wait_until
from testkit.servers import answers
from testkit.terminals import TerminalProcess

TOY_TRAINER = "testkit.toy_trainer:train"

# However busy the machine is, a job on small files is then checked while its request waits.
PATIENT_CHECKS = "import megatune_core.jobs.checks.validation as checks; checks._QUICK_MODEL_SECONDS = 1000"

_WITH_THE_TOY_PRECHECK = f"""
{PATIENT_CHECKS}
import dataclasses, megatune_core.processes.work as work
work.MODEL_CHECK = dataclasses.replace(
    work.MODEL_CHECK, function="testkit.toy_trainer:precheck", preload=work.SYNTAX_CHECK.preload
)
"""

# Importing these is most of what it costs to start the API or a worker.
_SERVICE_MODULES = ("megatune_api.server", "megatune_cli.embedded", "megatune_worker.app", "redis")


def _inherited_variables():
    """Without the developer's own settings and AWS account."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("MEGATUNE_", "AWS_"))}


def _as_variables(settings):
    return {f"MEGATUNE_{name.upper()}": str(value) for name, value in settings.items() if value is not None}


class RunningService(Client):
    """The API and each worker as a process of its own."""

    def __init__(self, folder, toy, api_setup, environment, fresh_children, settings, stack):
        (port,) = free_ports(1)
        super().__init__(f"http://127.0.0.1:{port}", f"test-{secrets.token_hex(16)}")
        self.folder, self.workers = folder, []
        self._trainer = TOY_TRAINER if toy else None
        self._stack = stack
        settings = {"data_dir": folder / "data", "api_key": self.api_key, **settings}
        self.settings = Settings(**settings)
        self.db = Database(self.settings)
        self.environment = {
            **_inherited_variables(),
            **_as_variables(settings),
            "MEGATUNE_URL": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            **environment,
        }
        if "PYTEST_CURRENT_TEST" in self.environment and not (toy or fresh_children):
            self._engine_server = engine_server(self.environment)
            self.environment |= self._engine_server.variables
        serve = f"from megatune_cli.embedded import serve; serve(port={port}, worker=False)"
        code = "\n".join([_WITH_THE_TOY_PRECHECK if toy else "", api_setup, serve])
        self.api = self._process(code, "api", lambda: answers(f"{self.url}/healthz"))

    def add_worker(self, trainer=None, setup="pass", in_terminal=False, **environment):
        """`trainer` is a `module:function` to run jobs with. `setup` is Python that runs before the worker starts."""
        trainer = trainer or self._trainer
        arguments = f"'cpu', {trainer!r}" if trainer else "'cpu'"
        code = f"{setup}\nfrom megatune_worker.app import run\nrun({arguments})"
        log = self.folder / f"worker-{len(self.workers)}.log"
        worker = self._process(
            code, log.stem, lambda: "is ready" in log.read_text(), in_terminal, **environment
        )
        self.workers.append(worker)
        return worker.start()

    def new_project(self):
        """A client that starts with nothing, and shares the workers."""
        name = f"p{secrets.token_hex(4)}"
        client = Client(self.url, keys.create_key(self.db, name, project=name))
        client.project = name
        self._stack.callback(client.http.close)
        return client

    def _process(self, code, name, is_ready, in_terminal=False, **environment):
        log, env = self.folder / f"{name}.log", self.environment | environment
        if in_terminal:
            process = TerminalProcess([sys.executable, "-c", code], log, is_ready, env=env)
        elif "PYTEST_CURRENT_TEST" in env:
            process = ForkedProcess(code, log, is_ready, env=env, modules=_SERVICE_MODULES)
        else:  # a benchmark measures memory, which a fork shares with its server
            process = Process([sys.executable, "-c", code], log, is_ready, env=env)
        self._stack.callback(process.stop)
        return process


@contextmanager
def run_service(
    folder,
    *,
    toy=False,
    workers=1,
    api_setup="",
    environment=None,
    fresh_children=False,
    **settings,
):
    """`settings` are those of `Settings`. With `toy`, jobs take a second and a model is named `toy`.

    `api_setup` is Python that runs in the API's process before it starts. In a test, the real engine runs in forks of
    an `engine_server`. A test that inspects those processes needs `fresh_children`.
    """
    environment = dict(environment or {})
    folder.mkdir(parents=True, exist_ok=True)
    if toy:
        environment["HF_HUB_OFFLINE"] = "1"
        if settings.get("models_dir") is None:
            settings["models_dir"] = folder / "models"
            (folder / "models/toy").mkdir(parents=True, exist_ok=True)
            (folder / "models/toy/config.json").write_text("{}")
    with ExitStack() as stack:
        service = RunningService(folder, toy, api_setup, environment, fresh_children, settings, stack)
        stack.callback(service.http.close)
        stack.callback(service.db.close)
        service.api.start().wait_until_ready()
        for worker in [service.add_worker() for _ in range(workers)]:
            worker.wait_until_ready()
        wait_until(lambda: len(service.get("/v1/workers")["data"]) >= workers, "the workers to register")
        yield service
