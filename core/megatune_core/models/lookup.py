"""From the name that a user gives a model to its files. A name is never a path."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from megatune_core.db.tables import Checkpoint, Job
from megatune_core.errors import InvalidRequestError
from megatune_core.models.folders import (
    LINK_PREFIX,
    folder_named,
    linked_models,
    local_models,
    unknown_model,
    url_safe,
)
from megatune_core.settings import Settings
from megatune_engine.catalog import METHODS
from megatune_engine.spec import ModelSource

Origin = Literal["hub", "folder", "checkpoint"]
MODEL_KINDS = ("model", "adapter")  # of the checkpoints that the engine can load

_PART = r"\w(?:[\w.-]{0,94}\w)?"
HUB_ID = re.compile(rf"(?!.*(\.\.|--)){_PART}(/{_PART})?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class ModelRef:
    """A name, pinned to what it meant when it was given. Any machine can turn this into a `ModelSource`."""

    name: str
    origin: Origin
    weights: str  # a hub id, a folder's name or a checkpoint's id
    weights_name: str  # what an export calls them; for an adapter, this is its base
    revision: str | None = None
    adapter: str | None = None  # named as `weights` are
    adapter_origin: Origin = "checkpoint"
    adapter_revision: str | None = None  # a commit, for one on the hub
    is_reward_model: bool = False  # known only for adapters, and for models that were trained here

    @property
    def base_id(self) -> str | None:
        return self.weights if self.origin == "checkpoint" else None

    @property
    def checkpoint_ids(self) -> list[str]:
        adapter_id = self.adapter if self.adapter_origin == "checkpoint" else None
        return [checkpoint_id for checkpoint_id in (self.base_id, adapter_id) if checkpoint_id]


def resolve(session: Session, settings: Settings, project: str, name: str, param: str = "model") -> ModelRef:
    """This reads no files, so it takes an adapter on the hub or in a folder for a model. `adapters.find` does not."""
    if name.startswith("ft:"):
        checkpoint = checkpoint_named(session, project, name)
        if checkpoint is None:
            raise unknown_model(f"No finished job or checkpoint of this project is named {name!r}.", param)
        if checkpoint.kind not in MODEL_KINDS:
            raise InvalidRequestError(
                f"{name} is a GGUF export, for llama.cpp and Ollama. Name the model that it was made from.",
                param=param,
            )
        return _reference_to(session, checkpoint)
    if name.startswith(LINK_PREFIX) and name not in linked_models(settings, project):
        raise unknown_model(f"This project has no folder named {name!r} on the service's machine.", param)
    return resolve_untrained(settings, name, param)


def resolve_untrained(settings: Settings, name: str, param: str = "model") -> ModelRef:
    """Any name but an `ft:` one. It does not ask which project a linked folder belongs to."""
    if name.startswith(LINK_PREFIX) or name in local_models(settings):
        return ModelRef(name=name, origin="folder", weights=name, weights_name=name)
    if not HUB_ID.fullmatch(name):
        raise unknown_model(
            f"{name!r} is not a Hugging Face id, a folder's name in MEGATUNE_MODELS_DIR, or an ft: name. "
            "A path is never accepted.",
            param,
        )
    return ModelRef(name=name, origin="hub", weights=name, weights_name=name)


def checkpoint_named(session: Session, project: str, name: str) -> Checkpoint | None:
    return session.scalar(select(Checkpoint).filter_by(project=project, name=name))


def source_of(ref: ModelRef, settings: Settings, fetch_checkpoint: Callable[[str], Path]) -> ModelSource:
    """Checkpoints are fetched here. What is on the hub is left for the engine, whose process can be stopped."""

    def folder(origin: Origin, name: str) -> Path:
        return fetch_checkpoint(name) if origin == "checkpoint" else folder_named(settings, name)

    source = ModelSource(
        location=ref.weights if ref.origin == "hub" else str(folder(ref.origin, ref.weights)),
        revision=ref.revision,
        trust_remote_code=settings.trust_remote_code,
        name=ref.weights_name,
        adapter_name=ref.name if ref.adapter else None,
    )
    if ref.adapter is None:
        return source
    if ref.adapter_origin == "hub":
        return replace(source, hub_adapter=ModelSource(location=ref.adapter, revision=ref.adapter_revision))
    return replace(source, adapter=folder(ref.adapter_origin, ref.adapter))


def fine_tuned_name(base: str, project: str, suffix: str | None, job_id: str) -> str:
    """As OpenAI's, `ft:base:project:suffix:id`, with nothing in it that a URL would have to escape."""
    root = base.split(":")[1] if base.startswith(("ft:", LINK_PREFIX)) else base.rpartition("/")[2]
    parts = (root, project, suffix or "", job_id[-10:])
    return "ft:" + ":".join(map(url_safe, parts))


def _reference_to(session: Session, checkpoint: Checkpoint) -> ModelRef:
    job = session.get_one(Job, checkpoint.job_id)
    if checkpoint.kind == "adapter":
        start = ModelRef(**job.recipe["model"])
        ref = replace(
            start,
            revision=job.revision,
            adapter=checkpoint.id,
            adapter_origin="checkpoint",
            adapter_revision=None,
        )
    else:
        ref = ModelRef(
            name=checkpoint.name, origin="checkpoint", weights=checkpoint.id, weights_name=checkpoint.name
        )
    return replace(ref, name=checkpoint.name, is_reward_model=METHODS[job.recipe["method"]].head == "scalar")
