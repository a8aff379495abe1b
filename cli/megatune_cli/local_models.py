"""Models that are given by their folder. The API takes no path, so the folder is linked into the data folder."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from megatune_cli.client import Client, escaped
from megatune_cli.display.console import note
from megatune_cli.errors import InputError
from megatune_cli.names import trained_model_name
from megatune_cli.paths import expanded


def is_path(text: str) -> bool:
    """Whether a model's name can only be a path. `org/model` is a name, whatever the working directory holds."""
    return text.startswith((".", "/", "~")) or text.endswith("/") or text.count("/") > 1


def model_in(folder: Path, text: str) -> str:
    """The model that a job or grader file in `folder` names. A path is relative to that folder."""
    return str(folder.absolute() / expanded(text)) if is_path(text) else text


def folder_at(text: str) -> Path:
    from megatune_core.models.folders import holds_model  # pydantic is slow to import, and --help needs none

    folder = expanded(text).resolve()
    if not folder.is_dir():
        raise InputError(f"There is no folder at {text}.")
    if not holds_model(folder):
        raise InputError(f"{text} holds no model: it has neither a config.json nor an adapter_config.json.")
    return folder


def model_name(client: Client, text: str) -> str:
    """The service's name for the model or adapter in the folder `text`, or for a job's id. Names pass through."""
    from megatune_core.models import folders
    from megatune_core.settings import read_settings

    if not is_path(text):
        if folders.holds_model(Path(text)):
            note(f"{text} is taken as a model's name. For the folder, write ./{text}", "dim")
        return trained_model_name(client, text)
    folder, settings = folder_at(text), read_settings()
    if settings.data_dir.is_dir():
        # A service with another data folder does not see the link, and answers 404. A new link is then removed.
        with suppress(InputError), ExitStack() as undo:
            project = escaped(client.get("/project")["id"])
            earlier = folders.linked_models(settings, project)
            if (link := folders.link(settings, project, folder)).name not in earlier:
                undo.callback(link.unlink)
            client.get(f"/models/{escaped(link.name)}")
            undo.pop_all()
            return link.name
    raise InputError(
        f"The service at {client.url} cannot read {text}, as it does not use this machine's data folder, "
        f"{settings.data_dir}. If it runs here, set MEGATUNE_DATA_DIR to its own. Otherwise copy the model into "
        "its MEGATUNE_MODELS_DIR, or push it to Hugging Face, and give that name."
    )


def with_model_names(client: Client, grader: dict[str, Any]) -> dict[str, Any]:
    return with_models(grader, partial(model_name, client))


def with_models(grader: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """`grader`, with `rename` applied to its model, and to those of its parts."""
    changed = dict(grader)
    if isinstance(model := grader.get("model"), str):
        changed["model"] = rename(model)
    if isinstance(parts := grader.get("graders"), dict):
        changed["graders"] = {
            name: with_models(part, rename) if isinstance(part, dict) else part
            for name, part in parts.items()
        }
    return changed
