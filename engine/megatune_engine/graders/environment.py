"""A user's own `call(name, arguments, item, state)`, which answers the tool calls of rollouts.

It runs in the graders' sandbox. Each rollout has a process of its own there, so its state may hold any object, and a
call that hangs or crashes costs no other rollout.
"""

import contextlib
import json
import os
import resource
import signal
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple

from megatune_engine.errors import ConfigError, TrainingError
from megatune_engine.generation.parsing import parse_json, without_surrogates
from megatune_engine.graders import sandbox
from megatune_engine.graders.python import find_function
from megatune_engine.spec import Environment

_PARAM = "environment.source"


class ToolResult(NamedTuple):
    text: str  # what the model reads
    failed: bool = False

    @classmethod
    def of_error(cls, cause: str) -> "ToolResult":
        return cls(f"Error: {without_surrogates(cause)}", failed=True)


def check_environment(environment: Environment, *, allow_python: bool) -> None:
    """Raise ConfigError unless it is allowed and defines `call`. None of its code runs."""
    if not allow_python:
        raise ConfigError(
            "An environment runs code on the server, which is turned off. "
            "The operator can allow it with MEGATUNE_ALLOW_PYTHON_GRADERS=true.",
            param="environment",
        )
    try:
        find_function(environment.source, "call", ("name", "arguments", "item", "state"))
    except ValueError as error:
        raise ConfigError(f"{_PARAM} is not valid: {error}.", param=_PARAM) from None


@contextlib.contextmanager
def running(environment: Environment) -> Iterator["Sessions"]:
    """Load the environment in the sandbox. On leaving, the sandbox's process group is killed."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each rollout holds a pipe open
    with sandbox.started(environment.source, "environment") as pipe, contextlib.ExitStack() as pipes:
        if error := sandbox.receive(pipe, sandbox.START_SECONDS, "environment").get("error"):
            raise ConfigError(f"The environment cannot be loaded. {error}", param=_PARAM)
        yield Sessions(pipe, pipes)


class Sessions:
    """Starts a `Session` for each rollout. Several threads may call `start`, and each may then use its own."""

    def __init__(self, pipe: Connection, pipes: contextlib.ExitStack) -> None:
        self._pipe, self._pipes = pipe, pipes
        self._starting = threading.Lock()

    def start(self, item: dict[str, Any], seed: int) -> "Session":
        ours, theirs = Pipe()
        with self._starting, theirs, contextlib.suppress(ConnectionError):
            self._pipes.enter_context(ours)
            send_handle(self._pipe, theirs.fileno(), 0)
        greeting = sandbox.receive(ours, sandbox.START_SECONDS, "environment")
        if error := greeting.get("error"):
            raise TrainingError(f"No process could be started for a rollout. {error}", param=_PARAM)
        ours.send_bytes(json.dumps({"item": item, "seed": seed}, default=str).encode())
        return Session(ours, greeting["pid"])


class Session:
    """One rollout's connection to its own process of the environment."""

    def __init__(self, pipe: Connection, pid: int) -> None:
        self._pipe, self._pid = pipe, pid
        self._fatal_error: str | None = None

    def call(self, name: str, arguments: str) -> ToolResult:
        """`arguments` is JSON. A failure becomes the result, so that the model can learn from it."""
        if self._fatal_error:
            return ToolResult.of_error(f"An earlier call ended the environment. {self._fatal_error}")
        if not isinstance(values := parse_json(arguments), dict):
            return ToolResult.of_error("The arguments must be a JSON object.")
        with contextlib.suppress(ConnectionError):  # `receive` reports a process that has ended
            self._pipe.send_bytes(json.dumps([name, values]).encode())
        answer = sandbox.receive(self._pipe, sandbox.CALL_SECONDS, "environment")
        if answer.get("lost"):
            self._fatal_error = answer["error"]
            with contextlib.suppress(ProcessLookupError):  # the user's code may have had it reaped
                os.kill(self._pid, signal.SIGKILL)
        if "error" in answer:
            return ToolResult.of_error(answer["error"])
        return ToolResult(without_surrogates(answer["result"]))

    def close(self) -> None:
        """Its process then ends."""
        self._pipe.close()
