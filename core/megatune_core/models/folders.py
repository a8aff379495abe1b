"""Models and adapters on the service's machine: the operator's, and those that a project has linked.

Only someone who can write to the data folder can make a link, so no request ever holds a path.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from megatune_core.errors import InvalidRequestError
from megatune_core.settings import Settings

MODEL_CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WHOLE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
LINK_PREFIX = "local:"

_LINK_NAME = re.compile(rf"{LINK_PREFIX}[\w.-]+:[0-9a-f]+", re.ASCII)
_LONGEST_LABEL = 64
_SAMPLES, _SAMPLE_BYTES = 32, 4096


def holds_model(folder: Path) -> bool:
    return (folder / MODEL_CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file()


def adapter_config_in(folder: Path) -> Path | None:
    """Some trainers save the base's config.json beside an adapter, so only weights make a whole model."""
    is_whole = any((folder / name).is_file() for name in WHOLE_WEIGHTS)
    return folder / ADAPTER_CONFIG if (folder / ADAPTER_CONFIG).is_file() and not is_whole else None


def local_models(settings: Settings) -> dict[str, Path]:
    """Those in the operator's models folder, which every project may name."""
    if settings.models_dir is None:
        return {}
    configs = [
        *settings.models_dir.glob(f"*/{MODEL_CONFIG}"),
        *settings.models_dir.glob(f"*/{ADAPTER_CONFIG}"),
    ]
    return {config.parent.name: config.parent for config in sorted(configs)}


def linked_models(settings: Settings, project: str) -> dict[str, Path]:
    """The project's links by name, including those whose folders have gone since."""
    return {path.name: path for path in sorted((_links(settings) / project).glob(f"{LINK_PREFIX}*"))}


def link(settings: Settings, project: str, folder: Path) -> Path:
    """Let a project use `folder` as a model, under the link's name: `local:FOLDER:HASH`.

    The hash tells apart two folders of one name, and changes when a folder's weights are replaced.
    """
    label = url_safe(folder.name)[:_LONGEST_LABEL] or "model"
    path = _links(settings) / project / f"{LINK_PREFIX}{label}:{_stamp(project, folder)}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.symlink_to(folder)
    return path


def is_intact(link: Path) -> bool:
    """Whether its folder still holds the model that it was made for."""
    return holds_model(link) and link.name.endswith(f":{_stamp(link.parent.name, link.readlink())}")


def folder_named(settings: Settings, name: str, param: str = "model") -> Path:
    """This looks among every project's links, so the caller must have checked that `name` is its own."""
    if folder := local_models(settings).get(name):
        return folder
    if not _LINK_NAME.fullmatch(name):
        raise unknown_model(f"This machine's MEGATUNE_MODELS_DIR has no model {name!r}.", param)
    paths = (project / name for project in _links(settings).glob("*"))
    if (path := next(filter(Path.is_symlink, paths), None)) is None:
        raise unknown_model(
            f"{name} is a folder of another machine. For all workers to read a model, put it in the "
            "MEGATUNE_MODELS_DIR of each.",
            param,
        )
    if not holds_model(path):
        raise unknown_model(
            f"{name} was the folder {path.readlink()}, which has been moved, deleted or emptied. Put it back "
            "there, or give the command line its new path.",
            param,
        )
    if not is_intact(path):
        raise unknown_model(
            f"{name} was the folder {path.readlink()}, whose weights have been replaced since. Put the earlier "
            "ones back, or give the command line the path again to use the new ones.",
            param,
        )
    return path


def url_safe(text: str) -> str:
    """For a part of a model's name: `my model!` becomes `my-model-`."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text)


def unknown_model(message: str, param: str) -> InvalidRequestError:
    return InvalidRequestError(message, param=param, code="model_not_found")


def _stamp(project: str, folder: Path) -> str:
    """A hash of the path and of samples of the weights. Training changes nearly all, and reading all takes minutes."""
    digest = hashlib.sha256(os.fsencode(f"{project}/{folder}"))
    for path in sorted(folder.glob("*.safetensors")):
        with suppress(OSError), path.open("rb") as file:  # the loader names a file that cannot be read
            size = path.stat().st_size
            for number in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * number // _SAMPLES))
    return digest.hexdigest()[:8]


def _links(settings: Settings) -> Path:
    return settings.data_dir / "linked_models"
