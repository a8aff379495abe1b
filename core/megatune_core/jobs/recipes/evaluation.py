"""An evaluation, as it is stored."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, ClassVar

from megatune_core.db.tables import Job, Kind
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.jobs.recipes.base import FileUse, Recipe, checkpoints_under
from megatune_core.models.lookup import ModelRef
from megatune_engine.evaluation.spec import EvaluationSpec, Questions


@dataclass(frozen=True, kw_only=True)
class EvaluationRecipe(Recipe):
    kind: ClassVar = Kind.EVALUATION
    id_prefix: ClassVar = "eval-"

    models: tuple[ModelRef, ...]
    file: str
    columns: dict[str, str]
    limit: int | None
    grader: dict[str, Any] | None
    grader_models: dict[str, ModelRef]
    max_new_tokens: int
    temperature: float
    seed: int
    asked_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def files(self) -> dict[str, FileUse]:
        return {"file": FileUse(self.file, columns=self.columns)}

    @property
    def checkpoint_ids(self) -> set[str]:
        return checkpoints_under([*self.models, *self.grader_models.values()])

    def name_for(self, job: Job) -> str:
        return job.id

    def questions(self, fetcher: Fetcher) -> Questions:
        return Questions(
            file=fetcher.file(self.file), columns=self.columns, limit=self.limit, grader=self.grader
        )

    def spec(self, fetcher: Fetcher) -> EvaluationSpec:
        return EvaluationSpec(
            models={ref.name: fetcher.model(ref) for ref in self.models},
            questions=self.questions(fetcher),
            grader_models={name: fetcher.model(ref) for name, ref in self.grader_models.items()},
            judges=fetcher.service.settings.judges,
            allow_python_graders=fetcher.service.settings.allow_python_graders,
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            seed=self.seed,
            now=self.asked_at.astimezone(),
        )
