"""Queued work as it is stored, by ids and names, and how a machine turns it into the engine's spec."""

from megatune_core.db.tables import Job
from megatune_core.jobs.recipes.base import FileUse, Recipe
from megatune_core.jobs.recipes.evaluation import EvaluationRecipe
from megatune_core.jobs.recipes.export import ExportFormat, ExportRecipe, ExportSource, training_job_id
from megatune_core.jobs.recipes.training import TrainingRecipe, shown_hyperparameters

__all__ = [
    "EvaluationRecipe",
    "ExportFormat",
    "ExportRecipe",
    "ExportSource",
    "FileUse",
    "Recipe",
    "TrainingRecipe",
    "recipe_of",
    "shown_hyperparameters",
    "training_job_id",
]

_BY_KIND: dict[str, type[Recipe]] = {
    each.kind: each for each in (TrainingRecipe, EvaluationRecipe, ExportRecipe)
}


def recipe_of(job: Job) -> Recipe:
    return _BY_KIND[job.kind].from_json(job.recipe)
