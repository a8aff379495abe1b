"""What the queue needs to know of any kind of work."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import TypeAdapter

from megatune_core.db.tables import Job, Json, Kind
from megatune_core.models.lookup import ModelRef


@dataclass(frozen=True)
class FileUse:
    file: str
    repeat: float = 1
    columns: dict[str, str] | None = None


class Recipe(ABC):
    """What a user asked for, with files by id and models by reference. It is stored as JSON, in `Job.recipe`."""

    kind: ClassVar[Kind]
    id_prefix: ClassVar[str]

    @property
    @abstractmethod
    def files(self) -> dict[str, FileUse]:
        """The files that it reads, by the request's field that names each, such as `training_file`."""

    @property
    @abstractmethod
    def checkpoint_ids(self) -> set[str]:
        """The checkpoints that it reads."""

    @abstractmethod
    def name_for(self, job: Job) -> str:
        """The name of the model that the job will make."""

    @property
    def has_nothing_to_do(self) -> bool:
        """If so, the job succeeds as it is created, as an export to the checkpoint's own format does."""
        return False

    def to_json(self) -> Json:
        return _adapter(type(self)).dump_python(self, mode="json")

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return _adapter(cls).validate_python(stored)


def checkpoints_under(models: Iterable[ModelRef]) -> set[str]:
    return {checkpoint_id for ref in models for checkpoint_id in ref.checkpoint_ids}


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
