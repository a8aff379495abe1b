"""The child process that holds one run open in a tracker, and the messages that it takes. `sync` is the other end."""

import os
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from megatune_core.processes.children import ChildError, load


@dataclass(frozen=True)
class Tracker:
    title: str
    run_class: str  # a `Run`, as `module:class`
    buffers: bool  # it uploads in the background, so nothing is sure to be stored until the run is closed
    required_variable: str | None = None


# By an entry's `type`, which is also the name of its package and of our extra.
TRACKERS = {
    "wandb": Tracker("Weights & Biases", f"{__package__}.wandb_run:WandbRun", buffers=True),
    # With no address, this client would make a store in the API's working folder.
    "mlflow": Tracker(
        "MLflow",
        f"{__package__}.mlflow_run:MlflowRun",
        buffers=False,
        required_variable="MLFLOW_TRACKING_URI",
    ),
}


@dataclass(frozen=True)
class RunSpec:
    id: str  # the same id always opens the same run
    job_id: str
    type: str
    options: dict[str, Any]  # as the request gave them
    data_dir: Path


@dataclass(frozen=True)
class JobState:
    status: str
    attempt: int
    settings: dict[str, Any]
    results: dict[str, str | None]


@dataclass(frozen=True)
class Update:
    job: JobState
    steps: dict[int, dict[str, float]]
    is_last: bool


class Run(Protocol):
    location: str  # completes the sentence "MLflow has this job ..."

    def write(self, update: Update) -> None: ...

    def close(self, status: str) -> None: ...


def serve(parent: Connection, spec: RunSpec, variables: dict[str, str]) -> None:
    """Answers with the run's location, and then once for each update."""
    os.environ.update(variables)  # a child starts without them, as it is usually the engine's
    try:
        run: Run = load(TRACKERS[spec.type].run_class)(spec)
        parent.send(run.location)
        while not (update := parent.recv()).is_last:
            run.write(update)
            parent.send(True)
        run.write(update)
        run.close(update.job.status)
    except ModuleNotFoundError as error:
        if error.name != spec.type:
            raise
        parent.send(ChildError(f"It is not installed beside the API, which needs megatune[{spec.type}]."))
