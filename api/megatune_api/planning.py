"""Turns the body of a request into a recipe, which is what a job, an evaluation or an export is stored as.

A preview runs the same recipe as far as the memory plan.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from megatune_api.model_lookup import checked_grader, find_model, require_language_model
from megatune_api.schemas.evaluations import EvaluationRequest
from megatune_api.schemas.exports import ExportRequest
from megatune_api.schemas.job_requests import JobRequest, wire_param
from megatune_core.db.database import find
from megatune_core.db.tables import Checkpoint, Job, Json
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs import actions
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.jobs.recipes import (
    EvaluationRecipe,
    ExportRecipe,
    ExportSource,
    TrainingRecipe,
    training_job_id,
)
from megatune_core.jobs.scheduling import workers
from megatune_core.models import lookup
from megatune_core.models.lookup import ModelRef
from megatune_core.processes import work
from megatune_core.processes.children import ChildError
from megatune_core.processes.forks import Requester
from megatune_core.service import Service
from megatune_engine.catalog import METHODS
from megatune_engine.errors import EngineError
from megatune_engine.evaluation.spec import EvaluationSpec
from megatune_engine.exporting.spec import DEFAULT_QUANTIZATION, HubRepo


@contextmanager
def with_wire_params(body: JobRequest) -> Iterator[None]:
    """Rewrites an error's `param` from the engine's name for a field to its path in the request."""
    try:
        yield
    except (EngineError, ChildError, InvalidRequestError) as error:
        error.param = wire_param(error.param, body.method.type)
        raise


def training_recipe(service: Service, requester: Requester, body: JobRequest) -> TrainingRecipe:
    hyperparameters = body.engine_hyperparameters()
    grader = body.method.grader()
    model = find_model(service, requester, body.model)
    if METHODS[body.method.type].head != "scalar":
        require_language_model(model, "model")
    teacher = None
    if (name := body.method.teacher()) is not None:
        teacher = find_model(service, requester, name, "teacher")
        require_language_model(teacher, "teacher")
    if environment := body.method.environment():
        allowed = service.settings.allow_python_graders
        service.forks.call(work.ENVIRONMENT_CHECK, requester, environment, allow_python=allowed)
    recipe = TrainingRecipe(
        model=model,
        training_file=body.training_file,
        training_files=body.file_uses(),
        validation_file=body.validation_file,
        validation_split=body.validation_split,
        chat_template=body.chat_template,
        new_tokens=tuple(body.new_tokens or ()),
        method=body.method.type,
        hyperparameters=hyperparameters,
        columns=body.columns or {},
        grader=grader,
        grader_models=_grader_models(service, requester, grader),
        environment=environment,
        teacher=teacher,
        seed=secrets.randbelow(2**31) if body.seed is None else body.seed,
    )
    recipe.check_settings()
    return recipe


def evaluation_recipe(service: Service, requester: Requester, body: EvaluationRequest) -> EvaluationRecipe:
    models = [find_model(service, requester, name, "models") for name in body.models]
    for model in models:
        require_language_model(model, "models")
    return EvaluationRecipe(
        models=tuple(models),
        file=body.file,
        columns=body.columns or {},
        limit=body.limit,
        grader=body.grader,
        grader_models=_grader_models(service, requester, body.grader),
        max_new_tokens=body.max_new_tokens or EvaluationSpec.max_new_tokens,
        temperature=body.temperature or 0.0,
        seed=body.seed or 0,
    )


def export_recipe(service: Service, project: str, checkpoint_id: str, body: ExportRequest) -> ExportRecipe:
    if body.quantization and body.format != "gguf":
        raise InvalidRequestError("quantization applies only to the format gguf.", param="quantization")
    with service.db.read() as session:
        checkpoint = find(session, Checkpoint, project, checkpoint_id)
        job = find(session, Job, project, checkpoint.job_id)
        is_merged_already = body.format == "merged" and checkpoint.kind == "model"
        to_convert = None
        if body.format != "as_is" and not is_merged_already:
            to_convert = lookup.resolve(session, service.settings, project, checkpoint.name, "format")
    if to_convert and body.format == "gguf":
        require_language_model(to_convert, "format")
    recipe = ExportRecipe(
        source=ExportSource(
            checkpoint_id=checkpoint.id,
            name=checkpoint.name,
            training_job_id=training_job_id(job),
            step=checkpoint.step,
            metrics=checkpoint.metrics,
        ),
        method=job.recipe["method"],
        format=body.format,
        converted=to_convert,
        quantization=(body.quantization or DEFAULT_QUANTIZATION) if body.format == "gguf" else None,
        push_to_hub=HubRepo(**body.push_to_hub.model_dump()) if body.push_to_hub else None,
    )
    recipe.require_allowed(service.settings)
    return recipe


def preview(service: Service, requester: Requester, body: JobRequest) -> Json:
    """What the job would train on and need, on the largest live worker or, with none, on this machine."""
    project = requester.project
    with with_wire_params(body), service.scratch() as folder:
        recipe = training_recipe(service, requester, body)
        actions.require_inputs(service, project, recipe)
        requester = requester.also(lambda: actions.require_inputs(service, project, recipe))
        with service.db.read() as session:
            machine = workers.largest_machine(session)
        machine = machine or service.forks.call(work.DETECTION, requester, folder=folder)
        with actions.blaming_deleted_inputs(service, project, recipe):
            spec = recipe.spec(Fetcher(service, folder, requester.check, weights=False))
            return service.forks.call(work.PREVIEW, requester, spec, folder=folder, machine=machine)


def _grader_models(service: Service, requester: Requester, grader: Json | None) -> dict[str, ModelRef]:
    if grader is None:
        return {}
    _, models = checked_grader(service, requester, grader)
    return models
