"""A job as it is stored, by ids and names, and how a machine turns it into the engine's spec."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from megatune_core.db.tables import Checkpoint, File, Json
from megatune_core.errors import InvalidRequestError
from megatune_core.models import lookup
from megatune_core.models.lookup import ModelRef
from megatune_core.service import Service
from megatune_core.storage.backend import OnProgress, unwatched
from megatune_engine.catalog import DEFAULT_METHOD
from megatune_engine.spec import DataFile, Hyperparameters, JobSpec, Method, ModelSource


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: ModelRef
    training_file: str
    validation_file: str | None = None
    method: Method = DEFAULT_METHOD
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    columns: dict[str, str] = field(default_factory=dict)
    grader: dict[str, Any] | None = None
    grader_models: dict[str, ModelRef] = field(default_factory=dict)
    seed: int = 0

    @property
    def file_ids(self) -> dict[str, str]:
        """By the field that names each."""
        named = {"training_file": self.training_file, "validation_file": self.validation_file}
        return {param: file_id for param, file_id in named.items() if file_id is not None}

    @property
    def checkpoint_ids(self) -> set[str]:
        return {id_ for ref in (self.model, *self.grader_models.values()) for id_ in ref.checkpoint_ids}

    def to_json(self) -> Json:
        return _RECIPE.dump_python(self, mode="json")

    @staticmethod
    def from_json(stored: Json) -> "Recipe":
        return _RECIPE.validate_python(stored)


_RECIPE = TypeAdapter(Recipe)


@dataclass(frozen=True)
class Fetcher:
    """Gives stored things local paths, which last as long as `folder`. A preview needs no `weights`."""

    service: Service
    folder: Path
    on_progress: OnProgress = unwatched
    weights: bool = True

    def spec(self, recipe: Recipe) -> JobSpec:
        return JobSpec(
            model=self.model(recipe.model),
            training_file=self.file(recipe.training_file),
            validation_file=self.file(recipe.validation_file) if recipe.validation_file else None,
            method=recipe.method,
            hyperparameters=recipe.hyperparameters,
            columns=recipe.columns,
            grader=recipe.grader,
            grader_models={name: self.model(ref) for name, ref in recipe.grader_models.items()},
            allow_python_graders=self.service.settings.allow_python_graders,
            seed=recipe.seed,
        )

    def model(self, ref: ModelRef) -> ModelSource:
        return lookup.source_of(ref, self.service.settings, self._checkpoint)

    def files(self, recipe: Recipe) -> dict[str, DataFile]:
        return {param: self.file(file_id) for param, file_id in recipe.file_ids.items()}

    def file(self, file_id: str) -> DataFile:
        with self.service.db.read() as session:
            file = session.get(File, file_id)
        if file is None:
            raise _deleted(file_id)
        return DataFile(self.stored(file.key), file.filename, file.encoding)

    def stored(self, key: str) -> Path:
        return self.service.storage.fetch(key, self.folder, self.on_progress, self._is_wanted)

    def _checkpoint(self, checkpoint_id: str) -> Path:
        with self.service.db.read() as session:
            checkpoint = session.get(Checkpoint, checkpoint_id)
        if checkpoint is None:
            raise _deleted(checkpoint_id)
        return self.stored(f"{checkpoint.key}/model")

    def _is_wanted(self, path: str) -> bool:
        return self.weights or not (Path(path).name.startswith("model") and path.endswith(".safetensors"))


def _deleted(input_id: str) -> InvalidRequestError:
    return InvalidRequestError(f"{input_id} has been deleted.", code="input_deleted")
