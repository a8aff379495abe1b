"""A quick look at Hugging Face, so that a mistyped model is refused now and not after hours in the queue."""

import logging
from dataclasses import dataclass
from pathlib import Path

from megatune_core.errors import ServiceError
from megatune_core.models.folders import (
    ADAPTER_CONFIG,
    MODEL_CONFIG,
    WHOLE_WEIGHTS,
    adapter_config_in,
    unknown_model,
)

log = logging.getLogger(__name__)

LARGEST_CONFIG = 2**22
_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Repository:
    commit: str | None  # None for a folder, and where neither the hub nor its cache could tell
    adapter_config: Path | None = None  # if it holds an adapter, and no whole model


def is_cached_model(name: str) -> bool:
    return _cached(name, None, MODEL_CONFIG) is not None and _from_cache(name, None).adapter_config is None


def look_up(name: str, revision: str | None, param: str) -> Repository:
    """Refuses only on a clear answer. If the hub is out of reach from here, the worker has the last word."""
    from huggingface_hub import errors  # slow to import, and many installations never need it

    try:
        return _ask(name, revision, param)
    except errors.GatedRepoError:
        message = f"{name} is gated. Accept its terms on Hugging Face, and give the service an HF_TOKEN."
    except errors.RevisionNotFoundError:
        message = f"{name} has no revision {revision!r}."
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError, errors.HFValidationError):
        message = (
            f"There is no model {name!r} in MEGATUNE_MODELS_DIR or on Hugging Face. Check the name; a "
            "private model needs HF_TOKEN."
        )
    except ServiceError:
        raise
    except Exception as error:
        log.warning("Could not look up %s on Hugging Face: %s", name, error)
        return _from_cache(name, revision)
    raise unknown_model(message, param)


def _ask(name: str, revision: str | None, param: str) -> Repository:
    import huggingface_hub as hub
    from huggingface_hub import errors

    def metadata(file: str) -> hub.HfFileMetadata:
        return hub.get_hf_file_metadata(
            hub.hf_hub_url(name, file, revision=revision), timeout=_TIMEOUT_SECONDS
        )

    def size(file: str) -> int | None:
        try:
            return metadata(file).size or 0
        except errors.RemoteEntryNotFoundError:
            return None

    config_bytes = size(ADAPTER_CONFIG)
    if config_bytes is None or any(size(file) is not None for file in WHOLE_WEIGHTS):
        return Repository(metadata(MODEL_CONFIG).commit_hash)
    if config_bytes > LARGEST_CONFIG:
        raise unknown_model(f"The {ADAPTER_CONFIG} of {name} is too large to be one.", param)
    path = hub.hf_hub_download(name, ADAPTER_CONFIG, revision=revision, etag_timeout=_TIMEOUT_SECONDS)
    return Repository(_commit_of(Path(path)), Path(path))


def _from_cache(name: str, revision: str | None) -> Repository:
    config = _cached(name, revision, ADAPTER_CONFIG) or _cached(name, revision, MODEL_CONFIG)
    return Repository(_commit_of(config), adapter_config_in(config.parent)) if config else Repository(None)


def _commit_of(cached: Path) -> str:
    """The hub's cache keeps a commit's files in a folder of that name."""
    return cached.parent.name


def _cached(name: str, revision: str | None, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, file, revision=revision)
    return Path(path) if isinstance(path, str) else None
