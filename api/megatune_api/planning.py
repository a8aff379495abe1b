"""From the body of a request to a recipe, and from a recipe to its preview."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from megatune_api.schemas.evaluations import EvaluationRequest
from megatune_api.schemas.exports import ExportRequest
from megatune_api.schemas.job_requests import JobRequest, wire_param
from megatune_core.db.database import find
from megatune_core.db.tables import Checkpoint, Job, Json
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs import actions, workers
from megatune_core.jobs.data_checks import GraderOutline
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.jobs.recipes import (
    EvaluationRecipe,
    ExportRecipe,
    ExportSource,
    TrainingRecipe,
    training_job_id,
)
from megatune_core.models import adapters, hub, lookup
from megatune_core.models.lookup import ModelRef
from megatune_core.processes import work
from megatune_core.processes.children import ChildError
from megatune_core.processes.forks import Requester
from megatune_core.service import Service
from megatune_engine.catalog import METHODS
from megatune_engine.errors import EngineError
from megatune_engine.evaluation.spec import EvaluationSpec
from megatune_engine.exporting.spec import DEFAULT_QUANTIZATION, HubRepo
from megatune_engine.generation.parsing import ParsedReply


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
        _require_writer(model, "model")
    teacher = None
    if (name := body.method.teacher()) is not None:
        teacher = find_model(service, requester, name, "teacher")
        _require_writer(teacher, "teacher")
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
        grader_models={} if grader is None else checked_grader(service, requester, grader)[1],
        environment=environment,
        teacher=teacher,
        seed=secrets.randbelow(2**31) if body.seed is None else body.seed,
    )
    recipe.check_settings()
    return recipe


def evaluation_recipe(service: Service, requester: Requester, body: EvaluationRequest) -> EvaluationRecipe:
    models = [find_model(service, requester, name, "models") for name in body.models]
    for model in models:
        _require_writer(model, "models")
    return EvaluationRecipe(
        models=tuple(models),
        file=body.file,
        columns=body.columns or {},
        limit=body.limit,
        grader=body.grader,
        grader_models={} if body.grader is None else checked_grader(service, requester, body.grader)[1],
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
        is_converted = body.format != "as_is" and (body.format, checkpoint.kind) != ("merged", "model")
        model = (
            lookup.resolve(session, service.settings, project, checkpoint.name, "format")
            if is_converted
            else None
        )
    if model and body.format == "gguf":
        _require_writer(model, "format")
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
        converted=model,
        quantization=(body.quantization or DEFAULT_QUANTIZATION) if body.format == "gguf" else None,
        push_to_hub=HubRepo(**body.push_to_hub.model_dump()) if body.push_to_hub else None,
    )
    recipe.require_allowed(service.settings)
    return recipe


def _require_writer(model: ModelRef, param: str) -> None:
    if model.is_reward_model:
        raise InvalidRequestError(
            f"{model.name} is a reward model: it scores text and cannot write any.", param=param
        )


def find_model(service: Service, requester: Requester, name: str, param: str = "model") -> ModelRef:
    def resolve(name: str) -> ModelRef:
        requester.check()  # a grader may name many models, and the hub may be slow
        with service.db.read() as session:
            return lookup.resolve(session, service.settings, requester.project, name, param)

    return adapters.find(name, resolve, service.settings, param)


def checked_grader(
    service: Service, requester: Requester, config: Json
) -> tuple[GraderOutline, dict[str, ModelRef]]:
    """With its local models. A judge on the operator's server is known by its name alone, so no address is stored."""
    grader = service.forks.call(work.GRADER_CHECK, requester, config, service.settings.allow_python_graders)
    refs = {name: _find_classifier(service, requester, name) for name in sorted(grader.classifier_names)}
    local_judges = sorted(grader.judge_names - service.settings.judges.keys())
    return grader, refs | {name: _find_judge(service, requester, name) for name in local_judges}


def _find_classifier(service: Service, requester: Requester, name: str) -> ModelRef:
    if name in service.settings.judges:
        raise InvalidRequestError(
            f"{name} is a judge on a server, for score_model and label_model, and not a reward model.",
            param="grader",
        )
    ref = find_model(service, requester, name, "grader")
    if name.startswith("ft:") and not ref.is_reward_model:
        raise InvalidRequestError(f"{name} was not trained as a reward model.", param="grader")
    return ref


def _find_judge(service: Service, requester: Requester, name: str) -> ModelRef:
    """One on the hub is pinned to a commit, so that a job that resumes has the same judge."""
    try:
        ref = find_model(service, requester, name, "grader")
    except InvalidRequestError as error:
        if error.code != "model_not_found":
            raise
        names = ", ".join(service.settings.judges) or "none"
        message = f"{error} The judges on the operator's servers (MEGATUNE_JUDGES) are: {names}."
        raise InvalidRequestError(message, param=error.param, code=error.code) from None
    _require_writer(ref, "grader")
    if ref.origin == "hub" and ref.revision is None:
        return replace(ref, revision=hub.look_up(ref.weights, None, "grader").commit)
    return ref


def parse_sample(
    service: Service, requester: Requester, model: str, text: str, item: Json, grader: GraderOutline
) -> ParsedReply:
    """In a fork, since it loads the model's tokenizer and runs its chat template."""
    with service.scratch() as folder:
        fetcher = Fetcher(service, folder, requester.check, weights=False)
        source = fetcher.model(find_model(service, requester, model))
        return service.forks.call(work.SAMPLE_PARSE, requester, source, text, item, grader.sample_fields)


def preview(service: Service, requester: Requester, body: JobRequest) -> Json:
    """Planned for the largest live worker, or for this machine if there is none."""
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
