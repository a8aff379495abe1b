"""What a worker runs next for each kind of job. An export may have two stages: converting, and then pushing."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from sqlalchemy.orm import Session

from megatune_core.db.tables import Checkpoint, Job, Kind
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.jobs.recipes import EvaluationRecipe, ExportRecipe, TrainingRecipe
from megatune_core.jobs.results import checkpoints, curves
from megatune_core.jobs.scheduling import lifecycle


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One call of the engine, in a process of its own."""

    function: str  # `module:function`
    spec: Callable[[Fetcher], object]  # fetches the inputs, and builds the function's first argument
    uses_device: bool = True  # if so, the function takes all of `train`'s arguments
    resumable: bool = False  # if so, it is asked to stop. Otherwise it is killed
    checkpoint: Checkpoint | None = None  # that it resumes from
    inherited: dict[str, Any] = field(default_factory=dict)  # fields of `Saved` that the engine cannot know


def next_stage(trainer: str, session: Session, job: Job) -> Stage:
    match job.kind:
        case Kind.EVALUATION:
            return _evaluation(session, job)
        case Kind.EXPORT:
            return _export(job)
    return _training(trainer, session, job)


def _training(trainer: str, session: Session, job: Job) -> Stage:
    recipe, checkpoint = TrainingRecipe.from_json(job.recipe), checkpoints.resume_point(session, job.id)
    curves.rewind(session, job, checkpoint.step if checkpoint else None)
    if checkpoint:
        lifecycle.add_event(session, job, f"Resuming from step {checkpoint.step}.")
        # Neither `auto` on other hardware nor a new commit on the hub may change a job halfway.
        recipe = TrainingRecipe.from_json(job.recipe | {"hyperparameters": job.resolved_hyperparameters})
        recipe = replace(recipe, model=replace(recipe.model, revision=job.revision))
    resumable = recipe.hyperparameters.resumable
    return Stage(function=trainer, spec=recipe.spec, resumable=resumable, checkpoint=checkpoint)


def _evaluation(session: Session, job: Job) -> Stage:
    if checkpoint := checkpoints.resume_point(session, job.id):
        lifecycle.add_event(session, job, f"Resuming, with {checkpoint.step:,} replies done.")
    spec = EvaluationRecipe.from_json(job.recipe).spec
    return Stage(
        function="megatune_engine.evaluation.run:evaluate", spec=spec, resumable=True, checkpoint=checkpoint
    )


def _export(job: Job) -> Stage:
    recipe = ExportRecipe.from_json(job.recipe)
    if checkpoint_id := recipe.checkpoint_id(job):
        spec = partial(recipe.push, checkpoint_id)
        return Stage(function="megatune_engine.exporting.hub_push:push", spec=spec, uses_device=False)
    return Stage(
        function="megatune_engine.exporting.conversion:convert",
        spec=recipe.conversion,
        uses_device=False,
        inherited={"step": recipe.source.step, "metrics": recipe.source.metrics},
    )
