"""Checks files and jobs. Small ones are checked while their request waits, and the rest in the background.

An input is refused only if it is at fault. If the check itself fails, as on a full disk, a file is checked again
later. A job is then queued unchecked, since its worker makes the same checks.
"""

import math
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sqlalchemy import Select, func, select

from megatune_core.db.columns import Now
from megatune_core.db.database import OUTAGES
from megatune_core.db.tables import File, Job
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.jobs.recipes import EvaluationRecipe, Recipe, TrainingRecipe, recipe_of
from megatune_core.jobs.scheduling import lifecycle
from megatune_core.jobs.scheduling.lifecycle import Status
from megatune_core.processes import work
from megatune_core.processes.children import ChildError
from megatune_core.processes.forks import Requester
from megatune_core.processes.redaction import redact
from megatune_core.service import Service
from megatune_engine.data.formats import is_compressed
from megatune_engine.errors import CapacityError, DataError, DownloadError
from megatune_engine.spec import DataFile
from megatune_engine.system.wording import duration

QUICK_BYTES = 8 * 2**20

_QUICK_SECONDS = 20
_QUICK_MODEL_SECONDS = 3  # with the wait for torch's import and for the hub. Some clients give up after 5
# A file whose check fails this often in one of these ways is refused, since the file may be the cause.
_MOST_TRIES = {
    "crashed": lifecycle.CRASH_CAP,
    "internal_error": lifecycle.CRASH_CAP,
    "timeout": lifecycle.RETRY_CAP,
}
_PASSING_CODES = (CapacityError.code, DownloadError.code)  # the engine's errors that do not blame the input

# Each project's oldest file, or job, that waits for its check.
UNCHECKED_FILES: Select[str, str] = (
    select(File.project, func.min(File.id))
    .where(File.status == "uploaded", File.is_due())
    .group_by(File.project)
)
UNCHECKED_JOBS: Select[str, str] = (
    select(Job.project, func.min(Job.id)).where(Job.status == Status.VALIDATING).group_by(Job.project)
)


class _AbandonedError(Exception):
    """Nobody waits for this check any more."""


def require_usable(file: File, param: str) -> None:
    if file.purpose != "fine-tune":
        raise InvalidRequestError(f"{file.id} holds a job's results, not training data.", param=param)
    if file.status == "error":
        raise InvalidRequestError(
            f"{file.id} cannot be read. {file.status_details}", param=param, code=DataError.code
        )


def check_file_if_quick(service: Service, requester: Requester, file: File, path: Path) -> None:
    """Sets the status of a new row, if its file can be checked while the request waits."""
    if _is_small(path):
        with suppress(ChildError):
            data = DataFile(path, file.filename, file.encoding)
            _record(file, service.forks.call(_quick(work.SYNTAX_CHECK), requester, data))


def check_job_if_quick(service: Service, requester: Requester, recipe: Recipe) -> bool:
    """Raises if the job cannot run. Returns whether it could be checked while the request waits."""
    with service.scratch() as folder:
        fetcher = Fetcher(service, folder, requester.check, weights=False)
        if not all(_is_small(fetcher.file(use.file).path) for use in recipe.files.values()):
            return False
        try:
            _check_layouts(fetcher, requester, recipe, is_quick=True)
            _check_model(fetcher, _within(_QUICK_MODEL_SECONDS, requester), recipe)
        except _AbandonedError:
            return False
        except ChildError as error:
            if _blames_the_input(error):
                raise
            return False
    return True


def check_file(service: Service, stop: threading.Event, project: str, file_id: str) -> None:
    """It needs no claim: if two processes check the same file, they get the same result."""
    is_waiting = select(File.id).filter_by(id=file_id, status="uploaded")
    requester, most_tries = _requester(service, stop, project, is_waiting), 1.0
    try:
        with service.scratch() as folder:
            data = Fetcher(service, folder, requester.check).file(file_id)
            problem = service.forks.call(work.SYNTAX_CHECK, requester, data)
    except (_AbandonedError, *OUTAGES):
        return
    except Exception as error:  # each storage driver has its own
        problem, most_tries = str(error), _most_tries(error)
    with service.db.write() as session:
        file = session.get(File, file_id, with_for_update=True)
        if file is None or file.status != "uploaded":
            return
        if file.retries + 1 < most_tries:
            pause = service.settings.retry_pause(file.retries)
            file.retries, file.deferred_until = file.retries + 1, Now() + pause
            file.status_details = redact(f"Not checked yet. {problem} Trying again in {duration(pause)}.")
        else:
            _record(file, problem)


def check_job(service: Service, stop: threading.Event, project: str, job_id: str) -> None:
    is_waiting = select(Job.id).filter_by(id=job_id, status=Status.VALIDATING)
    requester, problem = _requester(service, stop, project, is_waiting), None
    try:
        recipe = recipe_of(service.db.find(Job, project, job_id))
        with service.scratch() as folder:
            fetcher = Fetcher(service, folder, requester.check, weights=False)
            _check_layouts(fetcher, requester, recipe, is_quick=False)
            _check_model(fetcher, requester, recipe)
    except (_AbandonedError, *OUTAGES):
        return
    except Exception as error:  # each storage driver has its own
        problem = error
    with service.db.write() as session:
        job = session.get(Job, job_id, with_for_update=True)
        if job is None or job.status != Status.VALIDATING:
            return
        if problem is None:
            lifecycle.move(session, job, Status.QUEUED, "The files are valid. Waiting for a worker.")
        elif isinstance(problem, ChildError | InvalidRequestError) and _blames_the_input(problem):
            lifecycle.fail(session, job, problem.code, str(problem), problem.param)
        else:
            message = f"The {job.kind} could not be checked yet. {problem} Waiting for a worker, which will check it."
            lifecycle.move(session, job, Status.QUEUED, message, "warn")
    service.queue.send(job_id)


def _check_layouts(fetcher: Fetcher, requester: Requester, recipe: Recipe, *, is_quick: bool) -> None:
    def run(check: work.Work, *arguments: object) -> None:
        fetcher.service.forks.call(_quick(check) if is_quick else check, requester, *arguments)

    match recipe:
        case TrainingRecipe():
            files = {
                param: (fetcher.file(use.file), use.columns or {}) for param, use in recipe.files.items()
            }
            run(work.LAYOUT_CHECK, files, recipe.method, recipe.grader)
        case EvaluationRecipe():
            run(work.QUESTIONS_CHECK, recipe.questions(fetcher))


def _check_model(fetcher: Fetcher, requester: Requester, recipe: Recipe) -> None:
    call = fetcher.service.forks.call
    match recipe:
        case TrainingRecipe():
            call(work.MODEL_CHECK, requester, recipe.spec(fetcher), fetcher.folder / "check")
        case EvaluationRecipe():
            call(work.CANDIDATES_CHECK, requester, recipe.spec(fetcher))


def _within(seconds: float, requester: Requester) -> Requester:
    deadline = time.monotonic() + seconds

    def watch() -> None:
        if time.monotonic() > deadline:
            raise _AbandonedError

    return requester.also(watch)


def _requester(service: Service, stop: threading.Event, project: str, is_waiting: Select[str]) -> Requester:
    def watch() -> None:
        with service.db.read() as session:
            if stop.is_set() or not session.scalar(is_waiting):
                raise _AbandonedError

    return Requester(project, watch)


def _blames_the_input(error: Exception) -> bool:
    if isinstance(error, ChildError):
        return error.by_input and error.code not in _PASSING_CODES
    return isinstance(error, InvalidRequestError)


def _most_tries(error: Exception) -> float:
    if _blames_the_input(error):
        return 1
    return _MOST_TRIES.get(getattr(error, "code", None) or "", math.inf)


def _is_small(path: Path) -> bool:
    return path.stat().st_size <= QUICK_BYTES and not is_compressed(path)


def _quick(check: work.Work) -> work.Work:
    return replace(check, seconds=_QUICK_SECONDS)


def _record(file: File, problem: str | None) -> None:
    file.status = "error" if problem else "processed"
    file.status_details = problem
