"""Reads from the database what a tracker has not yet been told of a job."""

import math
from dataclasses import replace

from megatune_core.db.database import Database
from megatune_core.db.integration_tables import TrackerRun
from megatune_core.db.tables import Job, Json
from megatune_core.integrations.trackers.client_process import JobState, Update
from megatune_core.jobs.recipes import shown_hyperparameters
from megatune_core.jobs.results import curves
from megatune_core.jobs.scheduling.lifecycle import FINISHED, Status

_PAGE = 500


class Updates:
    """`step` only grows, so the steps that a job repeats after a crash are not sent again.

    Validation adds values to a step that may have been sent already, so `names` says which of that step's were.
    """

    def __init__(self, db: Database, run: TrackerRun, job: Job) -> None:
        self._db, self._job_id = db, job.id
        self.step, self.names = run.sent_step, run.sent_names
        self._state = _state_of(job)
        self._sent_state: JobState | None = None

    def next(self, is_stopping: bool) -> Update | None:
        """None if there is no news. The last one comes once the job no longer runs, or the service stops."""
        with self._db.read() as session:
            # The job first: if it has ended, then the rows that are read after it are all there are.
            job = session.get(Job, self._job_id)
            rows = curves.read(session, self._job_id, after=self.step - 1, limit=_PAGE)
        if job is not None:
            self._state = _state_of(job)
        elif self._state.status not in FINISHED:  # it was deleted
            self._state = replace(self._state, status=Status.CANCELLED.value)
        is_last = is_stopping if self._state.status == Status.RUNNING else len(rows) < _PAGE
        steps = self._take(rows)
        if not (steps or is_last) and self._state == self._sent_state:
            return None
        self._sent_state = self._state
        return Update(self._state, steps, is_last)

    def _take(self, rows: list[Json]) -> dict[int, dict[str, float]]:
        steps = {}
        for row in rows:
            step = row.pop("step")
            sent = self.names if step == self.step else []
            new = {name: value for name, value in row.items() if name not in sent}
            if new:  # the database holds what is not finite as null
                steps[step] = {name: math.nan if value is None else value for name, value in new.items()}
            self.step, self.names = step, [*sent, *new]
        return steps


def _state_of(job: Job) -> JobState:
    results = {
        "fine_tuned_model": job.name if job.status == Status.SUCCEEDED else None,
        "error": job.error["message"] if job.error else None,
    }
    return JobState(job.status, job.attempt, _settings_of(job), results)


def _settings_of(job: Job) -> Json:
    """MLflow keeps a parameter's first value, so the hyperparameters wait until `auto` has been resolved."""
    are_final = job.resolved_hyperparameters or job.status in FINISHED
    settings = {
        **job.recipe,
        "hyperparameters": None,
        **(shown_hyperparameters(job) if are_final else {}),
        "job_id": job.id,
        "model": job.recipe["model"]["name"],
        "model_revision": job.revision,
        "grader_models": None,
        "teacher": (job.recipe.get("teacher") or {}).get("name"),
        "total_steps": job.total_steps,
        "suffix": job.suffix,
        "metadata": job.labels,
    }
    return {name: value for name, value in settings.items() if value not in (None, [], {})}
