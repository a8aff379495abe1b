"""From a stored job back to the body that asked for it. `planning.training_recipe` goes the other way."""

from pydantic import TypeAdapter

from megatune_core.db.tables import Job, Json
from megatune_core.jobs.recipes import FileUse, TrainingRecipe
from megatune_engine.spec import Hyperparameters

_HYPERPARAMETERS = TypeAdapter(Hyperparameters)


def asked_request(job: Job) -> Json:
    """A `JobRequest`, without the fields that are empty or at their defaults."""
    recipe = TrainingRecipe.from_json(job.recipe)
    optional = {
        "training_file": recipe.training_file,
        "training_files": [_training_file(use) for use in recipe.training_files],
        "validation_file": recipe.validation_file,
        "validation_split": recipe.validation_split,
        "chat_template": recipe.chat_template,
        "new_tokens": list(recipe.new_tokens),
        "columns": recipe.columns,
        "priority": job.priority,
        "suffix": job.suffix,
        "metadata": job.labels,
        "integrations": job.integrations,
    }
    return {
        "model": recipe.model.name,
        **{name: value for name, value in optional.items() if value},
        "method": {"type": recipe.method, recipe.method: _method_settings(recipe)},
        "seed": recipe.seed,
    }


def _training_file(use: FileUse) -> Json:
    """Empty `columns` stay, since they keep the job's own from applying to this file."""
    columns = {} if use.columns is None else {"columns": use.columns}
    return {"file": use.file, "repeat": use.repeat, **columns}


def _method_settings(recipe: TrainingRecipe) -> Json:
    hyperparameters = _HYPERPARAMETERS.dump_python(recipe.hyperparameters, mode="json", exclude_defaults=True)
    if lora := recipe.hyperparameters.lora:
        hyperparameters["lora"] = {"rank": lora.rank} | hyperparameters["lora"]
    settings = {
        "hyperparameters": hyperparameters,
        "grader": recipe.grader,
        "environment": recipe.environment and {"source": recipe.environment.source},
        "teacher": recipe.teacher and recipe.teacher.name,
    }
    return {name: value for name, value in settings.items() if value is not None}
