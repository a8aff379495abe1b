"""A job's run in MLflow."""

import os
import re
import time
import zlib
from collections.abc import Iterator
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag

from megatune_core.integrations.trackers.client_process import RunSpec, Update

_END_STATUSES = {"succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
_LONGEST_KEY = 250
_VALID_KEY = re.compile(r"\w[\w.\- :]*")  # no slash: in a folder store, `a` and `a/b` cannot both be files


class MlflowRun:
    def __init__(self, spec: RunSpec) -> None:
        # The default of 7 takes minutes to name a dead server, and the service tries again anyway.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        self._client = MlflowClient()
        experiment = spec.options["experiment"]
        experiment_id = self._experiment_id(experiment)
        # MLflow chooses its runs' ids, so ours goes in a tag.
        if found := self._client.search_runs([experiment_id], f"tags.`megatune.run` = '{spec.id}'"):
            run = found[0]
            self._client.update_run(run.info.run_id, "RUNNING")
        else:
            run = self._client.create_run(experiment_id, tags={"megatune.run": spec.id}, run_name=spec.job_id)
        self._id = run.info.run_id
        self._params, self._tags = set(run.data.params), dict(run.data.tags)
        self.location = f"as run {self._id} of the experiment {experiment}"

    def write(self, update: Update) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(valid_key(name), value, now, step)
            for step, values in update.steps.items()
            for name, value in values.items()
        ]
        settings = {valid_key(name): str(value) for name, value in _flatten(update.job.settings)}
        # MLflow refuses to change a parameter.
        params = [Param(key, value) for key, value in settings.items() if key not in self._params]
        results = {"status": update.job.status, **update.job.results}
        wanted = {f"megatune.{name}": value or "" for name, value in results.items()}
        tags = [RunTag(key, value) for key, value in wanted.items() if value != self._tags.get(key, "")]
        self._client.log_batch(self._id, metrics, params, tags, synchronous=True)
        self._params.update(settings)
        self._tags.update(wanted)

    def close(self, status: str) -> None:
        if status in _END_STATUSES:
            self._client.set_terminated(self._id, _END_STATUSES[status])
        elif status != "running":
            self._client.update_run(self._id, "SCHEDULED")

    def _experiment_id(self, name: str) -> str:
        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:
            if experiment := self._client.get_experiment_by_name(name):  # another job has just made it
                return experiment.experiment_id
            raise


def valid_key(name: str) -> str:
    """Users name graders and metadata, and MLflow refuses a whole batch for one odd key."""
    if len(name) <= _LONGEST_KEY and _VALID_KEY.fullmatch(name):
        return name
    checksum = f"_{zlib.crc32(name.encode()):08x}"  # so that "a?" and "a!" stay two names
    return re.sub(r"\W", "_", name)[: _LONGEST_KEY - len(checksum)] + checksum


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value
