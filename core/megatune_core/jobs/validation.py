"""Checks of users' data: a small file while its request waits, a large one afterwards, in a child."""

from collections.abc import Collection
from pathlib import Path

from sqlalchemy import select

from megatune_core.db.tables import File, Job
from megatune_core.errors import InvalidRequestError, ServiceError
from megatune_core.jobs import lifecycle
from megatune_core.jobs.lifecycle import Status
from megatune_core.jobs.recipes import Fetcher, Recipe
from megatune_core.processes import children
from megatune_core.service import Service
from megatune_engine.data.formats import check_syntax, is_compressed
from megatune_engine.data.layouts import check_layout
from megatune_engine.errors import DataError, EngineError
from megatune_engine.graders import parse_grader
from megatune_engine.spec import DataFile

QUICK_BYTES = 8 * 2**20

_TIMEOUT_SECONDS = 4 * 3600


def is_quick(path: Path) -> bool:
    return path.stat().st_size <= QUICK_BYTES and not is_compressed(path)


def syntax_problem(file: DataFile) -> str | None:
    try:
        check_syntax(file)
    except DataError as error:
        return str(error)
    return None


def record_syntax_check(file: File, problem: str | None) -> None:
    file.status = "error" if problem else "processed"
    file.status_details = problem


def require_usable(file: File, param: str) -> None:
    if file.purpose != "fine-tune":
        raise InvalidRequestError(f"{file.id} holds a job's results, not training data.", param=param)
    if file.status == "error":
        raise InvalidRequestError(
            f"{file.id} cannot be read. {file.status_details}", param=param, code=DataError.code
        )


def check_data(recipe: Recipe, files: dict[str, DataFile]) -> None:
    """That each file has a layout which the method can use, and the fields that the grader reads."""
    wanted = parse_grader(recipe.grader, allow_python=True).item_fields if recipe.grader else set()
    for param, file in files.items():
        try:
            fields = check_layout(file, recipe.method, recipe.columns)
        except EngineError as error:
            error.param = error.param or param
            raise
        if missing := wanted - fields - {"messages"}:  # the engine gives every item its `messages`
            raise DataError(
                f"The grader reads {_items(missing)}, which not every row of {file.name} has. "
                f"Every row has {_items(fields) or 'no field in common'}.",
                param=param,
            )


def check_next_file(service: Service) -> bool:
    """Returns whether there was one. Two processes may check the same file: they agree."""
    with service.db.read() as session:
        file_id = session.scalar(select(File.id).filter_by(status="uploaded").order_by(File.id).limit(1))
    if file_id is None:
        return False
    try:
        with service.scratch() as folder:
            data = Fetcher(service, folder).file(file_id)
            problem = children.call(f"{__name__}:syntax_problem", data, timeout=_TIMEOUT_SECONDS)
    except (children.ChildError, ServiceError) as error:
        problem = f"The file could not be checked. {error}"
    with service.db.write() as session:
        if file := session.get(File, file_id, with_for_update=True):
            record_syntax_check(file, problem)
    return True


def check_next_job(service: Service) -> bool:
    with service.db.read() as session:
        waiting = session.scalar(select(Job).filter_by(status=Status.VALIDATING).order_by(Job.id).limit(1))
    if waiting is None:
        return False

    def is_waiting() -> bool:
        with service.db.read() as session:
            return session.scalar(select(Job.status).filter_by(id=waiting.id)) == Status.VALIDATING

    recipe = Recipe.from_json(waiting.recipe)
    problem = None
    try:
        with service.scratch() as folder:
            files = Fetcher(service, folder).files(recipe)
            children.call(
                f"{__name__}:check_data", recipe, files, timeout=_TIMEOUT_SECONDS, wanted=is_waiting
            )
    except (children.ChildError, ServiceError) as error:
        problem = error
    with service.db.write() as session:
        job = session.get(Job, waiting.id, with_for_update=True)
        if job and job.status == Status.VALIDATING:
            if problem:
                lifecycle.fail(session, job, problem.code, str(problem), problem.param)
            else:
                lifecycle.move(session, job, Status.QUEUED, "The files are valid. Waiting for a worker.")
    service.queue.send(waiting.id)
    return True


def _items(fields: Collection[str]) -> str:
    return ", ".join(f"item.{name}" for name in sorted(fields))
