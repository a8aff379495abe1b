"""Puts a peft adapter from the hub or a folder on the base model that its config names.

That config is untrusted. So its base is looked up as any name in a request is, and is never a path.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatune_core.errors import InvalidRequestError
from megatune_core.models import hub
from megatune_core.models.folders import ADAPTER_CONFIG, adapter_config_in, folder_named
from megatune_core.models.lookup import HUB_ID, ModelRef
from megatune_core.settings import Settings

Resolver = Callable[[str], ModelRef]

_BASE_KEY = "base_model_name_or_path"
_REVISION = re.compile(r"(?!.*\.\.)\w[\w./-]{0,254}", re.ASCII)
# What peft records of a base that was loaded from its folder in the hub's cache.
_CACHE_FOLDER = re.compile(r"/models--([\w.-]+)/snapshots/([0-9a-f]{40})/?\Z", re.ASCII)
_LONGEST_NAME = 512


def find(name: str, resolve: Resolver, settings: Settings, param: str = "model") -> ModelRef:
    """Resolve `name`, and check that the model exists. For an adapter, the reference also names its base."""
    ref = resolve(name)
    if ref.adapter or (ref.origin == "hub" and hub.is_cached_model(name)):
        return ref
    repository = _look_at(ref, settings, param)
    if repository.adapter_config is None:
        return ref
    return replace(
        base_of(name, repository.adapter_config, resolve, settings, param),
        adapter=ref.weights,
        adapter_origin=ref.origin,
        adapter_revision=repository.commit,
    )


def base_of(
    name: str, config_path: Path, resolve: Resolver, settings: Settings, param: str = "model"
) -> ModelRef:
    """A reference to the base of the adapter `name`, for the caller to add the adapter to. It pins a hub commit."""
    try:
        config = _read(config_path)
        base = _named_in(config, resolve, settings, param)
    except InvalidRequestError as error:
        raise InvalidRequestError(
            f"{name} is an adapter whose base model cannot be used. {error} To name another, set "
            f"{_BASE_KEY} in a copy of its {ADAPTER_CONFIG} to a Hugging Face id or to the name of a folder in "
            "MEGATUNE_MODELS_DIR, with no revision.",
            param=param,
            code=error.code,
        ) from None
    return replace(base, name=name, is_reward_model=config.get("task_type") == "SEQ_CLS")


def _look_at(ref: ModelRef, settings: Settings, param: str) -> hub.Repository:
    if ref.origin == "hub":
        return hub.look_up(ref.weights, ref.revision, param)
    if ref.origin == "checkpoint":
        return hub.Repository(None)
    return hub.Repository(None, adapter_config_in(folder_named(settings, ref.weights, param)))


def _named_in(config: dict[str, Any], resolve: Resolver, settings: Settings, param: str) -> ModelRef:
    name, revision = config.get(_BASE_KEY), config.get("revision") or None
    if not (name and isinstance(name, str) and len(name) <= _LONGEST_NAME and name.isprintable()):
        raise InvalidRequestError("Its config names none.")
    if cached := _CACHE_FOLDER.search(name):
        name, revision = cached[1].replace("--", "/"), cached[2]
    if re.search(r"[/\\]", name) and not HUB_ID.fullmatch(name):
        raise InvalidRequestError(f"Its config gives the path {name}, and a path is never followed.")
    base = resolve(name)
    if base.origin == "hub" and revision:
        if not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
            raise InvalidRequestError("The revision in its config is not a branch, a tag or a commit.")
        base = replace(base, revision=revision)
    repository = _look_at(base, settings, param)
    if base.adapter or repository.adapter_config:
        raise InvalidRequestError(f"{name} is an adapter too.")
    return replace(base, revision=repository.commit or base.revision)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(hub.LARGEST_CONFIG))
    except (OSError, ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise InvalidRequestError("Its config cannot be read as a JSON object.")
    return config
