"""An export, as it is stored."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from megatune_core.db.tables import Job, Kind
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.jobs.recipes.base import FileUse, Recipe, checkpoints_under
from megatune_core.models.lookup import ModelRef
from megatune_core.settings import Settings
from megatune_engine.exporting.spec import ConversionSpec, HubRepo, PushSpec, Quantization
from megatune_engine.spec import Method

ExportFormat = Literal["merged", "gguf", "as_is"]


@dataclass(frozen=True, kw_only=True)
class ExportSource:
    """The checkpoint that is exported. What is made from it keeps its step and its metrics."""

    checkpoint_id: str
    name: str
    training_job_id: str
    step: int
    metrics: dict[str, float | None]


def training_job_id(job: Job) -> str:
    """The id of the job that trained the model in `job`'s checkpoints."""
    return job.recipe["source"]["training_job_id"] if job.kind == Kind.EXPORT else job.id


@dataclass(frozen=True, kw_only=True)
class ExportRecipe(Recipe):
    kind: ClassVar = Kind.EXPORT
    id_prefix: ClassVar = "ftexport-"

    source: ExportSource
    method: Method  # by which it was trained
    format: ExportFormat
    converted: ModelRef | None  # None if the source has that format already
    quantization: Quantization | None
    push_to_hub: HubRepo | None

    @property
    def files(self) -> dict[str, FileUse]:
        return {}

    @property
    def checkpoint_ids(self) -> set[str]:
        return {self.source.checkpoint_id} | checkpoints_under([self.converted] if self.converted else [])

    @property
    def has_nothing_to_do(self) -> bool:
        return not (self.converted or self.push_to_hub)

    def name_for(self, job: Job) -> str:
        return f"{self.source.name}:{self.format}-{job.id[-10:]}"

    def checkpoint_id(self, job: Job) -> str | None:
        """The checkpoint that holds the export's result, once there is one."""
        return (job.outcome or {}).get("checkpoint_id") if self.converted else self.source.checkpoint_id

    def require_allowed(self, settings: Settings) -> None:
        if self.push_to_hub and not settings.allow_hub_push:
            raise InvalidRequestError(
                "Pushing uses the operator's HF_TOKEN, so it needs MEGATUNE_ALLOW_HUB_PUSH=true on the API and the "
                "workers. Or download the checkpoint, and upload it yourself.",
                param="push_to_hub",
            )
        if self.converted and self.format == "gguf" and settings.llama_cpp_dir is None:
            raise InvalidRequestError(
                "GGUF is written by llama.cpp's own converter. Set MEGATUNE_LLAMA_CPP_DIR, on the API and the workers, "
                "to the folder that holds convert_hf_to_gguf.py.",
                param="format",
            )

    def conversion(self, fetcher: Fetcher) -> ConversionSpec:
        assert self.converted
        assert self.format != "as_is"
        self.require_allowed(settings := fetcher.service.settings)
        return ConversionSpec(
            model=fetcher.model(self.converted),
            format=self.format,
            quantization=self.quantization,
            llama_cpp_dir=settings.llama_cpp_dir,
        )

    def push(self, checkpoint_id: str, fetcher: Fetcher) -> PushSpec:
        assert self.push_to_hub
        self.require_allowed(fetcher.service.settings)
        return PushSpec(files=fetcher.checkpoint(checkpoint_id), to=self.push_to_hub)
