"""A fine-tuning job, as it is stored."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from megatune_core.db.tables import Job, Json, Kind
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.jobs.recipes.base import FileUse, Recipe, checkpoints_under
from megatune_core.models.lookup import ModelRef, fine_tuned_name
from megatune_engine.catalog import DEFAULT_METHOD
from megatune_engine.spec import (
    DataFile,
    Environment,
    Hyperparameters,
    JobSpec,
    Method,
    ModelSource,
    TrainingFile,
)


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Recipe):
    kind: ClassVar = Kind.TRAINING
    id_prefix: ClassVar = "ftjob-"

    model: ModelRef
    training_file: str | None = None
    training_files: tuple[FileUse, ...] = ()
    validation_file: str | None = None
    validation_split: float | None = None
    chat_template: str | None = None
    new_tokens: tuple[str, ...] = ()
    method: Method = DEFAULT_METHOD
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    columns: dict[str, str] = field(default_factory=dict)
    grader: dict[str, Any] | None = None
    grader_models: dict[str, ModelRef] = field(default_factory=dict)
    environment: Environment | None = None
    teacher: ModelRef | None = None
    seed: int = 0

    @property
    def files(self) -> dict[str, FileUse]:
        several = {
            f"training_files[{index}]": FileUse(
                use.file, columns=self.columns if use.columns is None else use.columns
            )
            for index, use in enumerate(self.training_files)
        }
        single = {"training_file": self.training_file, "validation_file": self.validation_file}
        return several | {
            param: FileUse(file_id, columns=self.columns)
            for param, file_id in single.items()
            if file_id is not None
        }

    @property
    def checkpoint_ids(self) -> set[str]:
        return checkpoints_under(filter(None, [self.model, self.teacher, *self.grader_models.values()]))

    def name_for(self, job: Job) -> str:
        return fine_tuned_name(self.model.name, job.project, job.suffix, job.id)

    def check_settings(self) -> None:
        """Raise if the engine would refuse the settings. Its spec is built with placeholders, so nothing is fetched."""
        self._spec(lambda file_id: DataFile(Path(), file_id), lambda ref: ModelSource(location=ref.name))

    def spec(self, fetcher: Fetcher) -> JobSpec:
        spec, settings = self._spec(fetcher.file, fetcher.model), fetcher.service.settings
        return replace(spec, judges=settings.judges, allow_python_graders=settings.allow_python_graders)

    def _spec(self, file: Callable[[str], DataFile], model: Callable[[ModelRef], ModelSource]) -> JobSpec:
        return JobSpec(
            model=model(self.model),
            training_file=None if self.training_file is None else file(self.training_file),
            training_files=tuple(
                TrainingFile(file(use.file), use.repeat, use.columns) for use in self.training_files
            ),
            validation_file=None if self.validation_file is None else file(self.validation_file),
            validation_split=self.validation_split,
            chat_template=self.chat_template,
            new_tokens=self.new_tokens,
            method=self.method,
            hyperparameters=self.hyperparameters,
            columns=self.columns,
            grader=self.grader,
            grader_models={name: model(ref) for name, ref in self.grader_models.items()},
            environment=self.environment,
            teacher=model(self.teacher) if self.teacher else None,
            seed=self.seed,
        )


def shown_hyperparameters(job: Job) -> Json:
    """The hyperparameters as the worker resolved them, or as they were asked for until it has.

    A plan lists each of LoRA's modules by its full path. Here they have short names, such as `q_proj`.
    """
    asked = job.recipe["hyperparameters"]
    values = job.resolved_hyperparameters or asked
    if not (lora := values.get("lora")) or not lora.get("target_modules"):
        return values
    last_names = dict.fromkeys(path.rpartition(".")[2] for path in lora["target_modules"])
    return values | {"lora": lora | {"target_modules": asked["lora"]["target_modules"] or list(last_names)}}
